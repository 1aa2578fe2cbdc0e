"""A corpus tokenised once, into a cache that ranks and nodes may share. docs/formats.md describes it."""

import hashlib
import os
import shutil
import socket
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from zoo.data.corpus import SPLITS, Corpus
from zoo.data.samples import ConversationEncoder
from zoo.data.store_files import (
    FORMAT,
    TABLES,
    TokenStore,
    check_ids,
    positions_of,
    read_index,
    read_store,
    read_tables,
    write_index,
)
from zoo.data.token_files import MAX_SAMPLED, open_token_files
from zoo.data.tokenising import read_text, train_bpe, write_tokens
from zoo.data.tokenizers import LibraryTokenizer, Tokenizer
from zoo.errors import ZooError
from zoo.files import atomic, local_path, locked, read_json, write_json
from zoo.hashing import fingerprint

_NO_STORE = (ZooError, FileNotFoundError, NotADirectoryError)  # it is damaged, or not there


class ContentHashCache:
    """A file that maps each host to a stamp of a corpus's sizes and times there, and to the hash of its contents."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            hosts = read_json(path).items()
            self._hosts = {host: (str(stamp), str(contents)) for host, (stamp, contents) in hosts}
        except (OSError, TypeError, ValueError):  # losing it only costs time
            self._hosts = {}

    def contents(self, stamp: str) -> str | None:
        """Accept a hash recorded by any host, since hosts may share the corpus too."""
        return dict(self._hosts.values()).get(stamp)

    def record(self, stamp: str, contents: str) -> str | None:
        """Note this host's copy. Return the hash that it had before, if no host has that now."""
        _, before = self._hosts.get(socket.gethostname(), (None, None))
        self._hosts[socket.gethostname()] = (stamp, contents)
        write_json(self._path, self._hosts)
        return None if any(held == before for _, held in self._hosts.values()) else before


def open_store(corpus: Corpus, tokenizer: Tokenizer | int, encoder: ConversationEncoder | None = None) -> TokenStore:
    """The corpus's tokens, built unless they are there. Conversations need an `encoder`.

    For text, an integer stands for a BPE of that size, which is trained here and kept in the store.
    """
    if corpus.kind == "token files":
        assert not isinstance(tokenizer, int)
        files = open_token_files(corpus, tokenizer)
        return replace(files, ids_hash=_hash_all_ids(corpus, files))
    encoder = encoder if corpus.is_chat else None
    home, times = cache_folder() / _name(corpus, tokenizer, encoder), _times(corpus)
    stamp = fingerprint([times, _layout(corpus)])
    contents = ContentHashCache(home.with_suffix(".json")).contents(stamp)
    if contents and (store := _find(home, contents, tokenizer)):
        return store

    # Copies of a corpus differ in their times, so it is the contents that say whether a store fits.
    contents = hash_contents(corpus)
    identity = {"files": times, "contents": contents}
    with ExitStack() as stack:
        unwritable = None
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(home.with_suffix(".lock")))  # one rank builds, and the others find it built
            outdated = ContentHashCache(home.with_suffix(".json")).record(stamp, contents)
        except (OSError, ZooError) as error:
            unwritable = getattr(error.__cause__ or error, "strerror", error)
        if store := _find(home, contents, tokenizer) or _upgrade(home, identity, corpus, tokenizer):
            return store
        if unwritable and corpus.is_packed:  # data for tuning is small enough to tokenise at every start
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            return _build(Path(scratch, "store"), identity, corpus, tokenizer, encoder)
        if unwritable:
            raise ZooError(f"Could not create a store in {home.parent}: {unwritable}. Set ZOO_CACHE to a folder.")
        _clear(home, identity, outdated)
        return _build(_folders(home, contents)[1] if home.exists() else home, identity, corpus, tokenizer, encoder)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo"
    return local_path(os.environ.get("ZOO_CACHE") or default) / "tokens"


def hash_contents(corpus: Corpus) -> str:
    hashes = []
    for source in corpus.sources:
        with source.path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint([hashes, _layout(corpus)])


def _hash_all_ids(corpus: Corpus, files: TokenStore) -> str | None:
    """None if the splits' digests cover them all. The files are read through once, and again when they change."""
    if max(len(files.train.tokens), len(files.val.tokens)) <= MAX_SAMPLED:
        return None
    cache, stamp = ContentHashCache(cache_folder() / f"{_name(corpus, 0, None)}.json"), _times(corpus)
    if known := cache.contents(stamp):
        return known
    digest = hashlib.sha256()
    for tokens in (files.train.tokens, files.val.tokens):
        for start in range(0, len(tokens), MAX_SAMPLED):
            digest.update(tokens[start : start + MAX_SAMPLED].astype("<u4").data)
    with suppress(ZooError):  # the cache may be read-only
        cache.record(stamp, digest.hexdigest()[:16])
    return digest.hexdigest()[:16]


def _name(corpus: Corpus, tokenizer: Tokenizer | int, encoder: ConversationEncoder | None) -> str:
    wanted = tokenizer if isinstance(tokenizer, int) else tokenizer.identity()
    key = [FORMAT, corpus.options() | {"field": corpus.column}, wanted]
    if corpus.kind != "text" or corpus.without:
        key += [corpus.kind, sorted(map(str, corpus.without)), encoder and encoder.identity()]
    return fingerprint(key)


def _times(corpus: Corpus) -> str:
    stats = {str(source.path): source.path.stat() for source in corpus.sources}
    return fingerprint({file: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for file, stat in stats.items()})


def _layout(corpus: Corpus) -> list[list[list[str | None]]]:
    """How each file is read, in order."""
    return [[[source.format, source.compression] for source in corpus.files[split]] for split in SPLITS]


def _folders(home: Path, contents: str) -> tuple[Path, Path]:
    """Where a store may lie. The second is for when another node keeps other text at the same path."""
    return home, home.with_name(f"{home.name}-{contents}")


def _find(home: Path, contents: str, wanted: Tokenizer | int) -> TokenStore | None:
    for folder in _folders(home, contents):
        with suppress(*_NO_STORE):
            index = read_index(folder)
            if index.get("contents") == contents:
                tokenizer = None if isinstance(wanted, int) else wanted
                return read_store(folder, index, read_tables(folder / TABLES), tokenizer)
    return None


def _clear(home: Path, identity: dict[str, str], outdated: str | None) -> None:
    """Before a build, remove stores that are damaged or half built, and one whose text no host has any longer."""
    for folder in [*home.parent.glob(f"{home.name}*/"), *home.parent.glob(f".{home.name}*.partial")]:
        try:
            index = read_index(folder)
            if "contents" in index:
                is_ours = index["contents"] in (identity["contents"], outdated)
            else:
                is_ours = index.get("files") == identity["files"]
        except _NO_STORE:
            is_ours = True
        if is_ours:
            shutil.rmtree(folder, ignore_errors=True)


def _build(
    folder: Path, identity: dict[str, str], corpus: Corpus, wanted: Tokenizer | int, encoder: ConversationEncoder | None
) -> TokenStore:
    tokenizer = train_bpe(corpus, wanted) if isinstance(wanted, int) else wanted
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    with atomic(folder) as partial:
        partial.mkdir()
        index, tables = write_tokens(partial, corpus, tokenizer, dtype, encoder, _lossy_tokenizer(wanted))
        index |= {"format": FORMAT, **identity, "dtype": dtype, "tokenizer": tokenizer.identity()}
        for split in SPLITS:
            path = partial / f"{split}.bin"
            n_tokens = path.stat().st_size // np.dtype(dtype).itemsize
            index[split] |= {"tokens": n_tokens, "crc32": check_ids(path, dtype, tokenizer.vocab_size)}
        if _times(corpus) != identity["files"]:
            raise corpus.changed()
        write_index(partial, index, tables)
    return read_store(folder, index, tables, tokenizer)


def _lossy_tokenizer(wanted: Tokenizer | int) -> LibraryTokenizer | None:
    """Bytes and a BPE trained here keep all text, so only another tokenizer is measured."""
    return wanted if isinstance(wanted, LibraryTokenizer) else None


def _upgrade(folder: Path, identity: dict[str, str], corpus: Corpus, wanted: Tokenizer | int) -> TokenStore | None:
    """Add the tables to a store of text that lacks them, if its text is still that of the corpus."""
    try:
        index = read_index(folder)
        key = "contents" if "contents" in index else "files"  # an old index has only the files' times
        if corpus.kind != "text" or index.get(key) != identity[key] or getattr(wanted, "had_dropout", False):
            return None
        if not isinstance(wanted, int) and index.get("tokenizer") != wanted.identity():
            return None
        old = read_store(folder, index)
        checksums = {
            name: check_ids(folder / f"{name}.bin", index["dtype"], old.tokenizer.vocab_size) for name in SPLITS
        }
    except _NO_STORE:
        return None
    today, tables = read_text(corpus, old.tokenizer, None, _lossy_tokenizer(wanted))
    for name, split in zip(SPLITS, (old.train, old.val), strict=True):
        separators, documents = positions_of(split.tokens, [old.tokenizer.end_of_text]), tables[f"{name}_documents"]
        ends = np.append(separators, len(split.tokens))
        ends = ends[ends > 0]
        if (today[name]["digest"], today[name]["bytes"], len(documents)) != (split.digest, split.n_bytes, len(ends)):
            return None
        documents["end"] = ends
        today[name] |= {"tokens": len(split.tokens), "crc32": checksums[name]}
    index |= today | identity
    with suppress(ZooError):  # the cache may be read-only
        write_index(folder, index, tables)
    return read_store(folder, index, tables, old.tokenizer)
