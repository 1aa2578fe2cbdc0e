"""Which files a data path stands for, and which of them are named as held out."""

import glob
import os
import re
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from zoo.data.sources import Source, identify
from zoo.errors import ZooError
from zoo.files import local_path, read_json

# Files that describe a data set. Beside its rows they are no part of it.
_DESCRIPTION = re.compile(r"readme([._-].*)?|(licen[cs]e|citation)(\.(md|txt|rst|cff|bib))?", re.IGNORECASE)
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}

_SPLIT_WORD = re.compile(
    r"(?<![a-z])((?P<train>train(ing)?)|(?P<val>val(id|idation)?|dev|eval(uation)?)|(?P<test>test))(set|data)?(?![a-z])"
)
_TEXT_OF_A_DATA_SET = {".txt", ".raw", ".tokens", ".csv", ".tsv"}


class Found(NamedTuple):
    sources: list[Source]  # in the order in which they are read
    skipped: list[Path]  # READMEs and the like, hidden files, run folders, and folders that cannot be listed


def find(path: str | Path | None, field: str | None, encoding: str, without: Collection[Path] = ()) -> Found:
    """The files of a file, folder or glob, in a fixed order. By default, the standard library's top-level sources."""
    names, ignored = _names(path)
    sources = [identify(name, field, encoding) for name in names if name.resolve() not in without]
    if tokens := _token_files(sources):
        others = {source.name for source in sources if source.name.suffix != ".idx"} - {one.name for one in tokens}
        return Found(list({source.path: source for source in tokens}.values()), sorted(others))
    rows = [source for source in sources if source.format != "text" and source.name.name not in _METADATA]
    above_rows = {folder for source in rows for folder in source.name.parents}
    extras = {file for name in names if name.name == "state.json" for file in _beside_shards(name)}

    used: dict[Path, Source] = {}  # several links to one file count once
    descriptions = []
    for source in sources:
        name = source.name
        describes = name.name in _METADATA or (source.format == "text" and _DESCRIPTION.fullmatch(name.name))
        if name in extras or (describes and name.parent in above_rows):
            descriptions.append(name)
        else:
            used.setdefault(source.path, source)
    return Found(list(used.values()), [*descriptions, *ignored])


def by_split(sources: list[Source]) -> dict[str, list[Source]]:
    """The files under train, val and test, by the last such word in their paths below the folder that they share.

    A plain-text file is held out only if a matching training file lies beside it: `blood test.txt` is not a split.
    """
    top = shared_folder(sources)
    marks = [_mark(source.name.absolute().relative_to(top)) for source in sources]
    beside_training = {prefix for prefix, split in marks if split == "train"}
    splits: dict[str, list[Source]] = {"train": [], "val": [], "test": []}
    for source, (prefix, split) in zip(sources, marks, strict=True):
        is_split_text = prefix in beside_training and not _TEXT_OF_A_DATA_SET.isdisjoint(source.name.suffixes)
        is_data_set = source.format != "text" or source.holds_ids or is_split_text
        splits[split if split and is_data_set else "train"].append(source)
    return splits if splits["train"] else {"train": sources, "val": [], "test": []}


def shared_folder(sources: list[Source]) -> str:
    return os.path.commonpath([source.name.absolute().parent for source in sources] or [Path.cwd()])


def _mark(name: Path) -> tuple[str, str | None]:
    """What stands before the word that names a path's split, and that split.

    It is the last such word, but a folder such as test/ holds out all that lies in it.
    """
    path = name.as_posix().lower()
    words = list(_SPLIT_WORD.finditer(path))
    held_out = [word for word in words if not word["train"] and f"/{path}"[word.start() :].startswith(f"/{word[0]}/")]
    if not words:
        return "", None
    word = (held_out or words)[-1]
    return path[: word.start()], next(split for split, text in word.groupdict().items() if text)


def _token_files(sources: list[Source]) -> list[Source]:
    """The token files, if they are the corpus: one is named like a split or indexed, or they are most of the bytes."""
    tokens = [source for source in sources if source.holds_ids]
    # Beside a .bin, arrays are its offsets or Megatron's order of samples.
    tokens = [source for source in tokens if source.name.suffix.lower() == ".bin"] or tokens
    if not tokens or any(_mark(Path(one.name.name))[1] or one.name.with_suffix(".idx").exists() for one in tokens):
        return tokens
    own, total = (sum(source.path.stat().st_size for source in group) for group in (tokens, sources))
    return tokens if 2 * own > total else []


def _names(path: str | Path | None) -> tuple[list[Path], list[Path]]:
    """The files as the path names them, with links unresolved; and what was passed over."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).resolve().glob("[!_]*.py")), []
    if not path:
        raise ZooError("A data path is blank. Give a file, a folder or a glob.")
    given = local_path(path)
    pair = Path(f"{str(given).removesuffix('.idx')}.bin")  # Megatron names a .bin and its .idx by their prefix
    if (given.suffix == ".idx" or not given.exists()) and pair.exists():
        given = pair
    matches = [given] if os.path.lexists(given) else sorted(_expand(given))
    if not matches:
        raise ZooError(f"No file matches {path}. A data path must be a file, a folder or a quoted glob.")
    ignored: list[Path] = []
    seen: set[Path] = set()
    names = sorted({name for match in matches for name in _walk(match, seen, ignored) if not name.is_dir()})
    runs = {name.parent for name in names if name.name == "run.json" and name.with_name(".lock").exists()}  # our own
    names = [name for name in names if runs.isdisjoint(name.parents)]
    if not names:
        raise ZooError(f"{path} holds no files, apart from any hidden ones.")
    for name in names:
        if not name.exists():
            raise ZooError(f"{name} is a link that leads to no file. Mend or remove it.")
        if not name.is_file():
            raise ZooError(f"{name} is not a regular file. A corpus is read more than once, so save it to disk.")
    return names, sorted([*runs, *(name for name in ignored if runs.isdisjoint(name.parents))])


def _expand(pattern: Path) -> Iterator[Path]:
    """The matches of a glob. The standard library's `**` would follow a loop of links for ever."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))  # noqa: PTH207 (unlike pathlib, it leaves out hidden files)
        return
    at = pattern.parts.index("**")
    for top in _expand(Path(*pattern.parts[:at])):
        for folder in filter(Path.is_dir, _walk(top, set(), [])):
            yield from _expand(Path(glob.escape(str(folder)), *pattern.parts[at + 1 :]))


def _walk(path: Path, seen: set[Path], ignored: list[Path]) -> Iterator[Path]:
    """A path and all that lies under it. A folder is entered once, however many links lead to it."""
    if not path.is_dir():
        yield path
    elif not os.access(path, os.R_OK):
        ignored.append(path)
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        yield path
        for child in sorted(path.iterdir()):
            if child.name.startswith("."):
                ignored.append(child)
            else:
                yield from _walk(child, seen, ignored)


def _beside_shards(state: Path) -> list[Path]:
    """`save_to_disk` lists its shards in state.json. Other Arrow files there are the cache of a later `map`."""
    if not state.with_name("dataset_info.json").exists():
        return []
    try:
        shards = {state.with_name(shard["filename"]) for shard in read_json(state)["_data_files"]}
    except (KeyError, TypeError, ValueError):
        raise ZooError(f"{state} does not list the data set's files. Copy or save the data set again.") from None
    for shard in sorted(shards):
        if not shard.exists():
            raise ZooError(f"{shard} is missing, though {state.name} lists it. Copy or save the data set again.")
    return [state, *(file for file in state.parent.glob("*.arrow") if file not in shards)]
