"""`zoo validate`."""

from pathlib import Path
from typing import Any

from zoo.cli.architecture import is_part
from zoo.cli.arguments import SOURCE, Parser
from zoo.cli.lightning_cli import ZooCLI, stored_settings
from zoo.cli.settings import Setting, Settings
from zoo.components.roles import Decoder, step_listeners
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.io.loading import checkpoint_in, load, load_description
from zoo.models.lengthen import lengthened
from zoo.objectives import Distillation, MultiTokenPrediction, NextToken
from zoo.registry import Description, class_and_options, factory_of, flatten
from zoo.training.by_position import LossByPosition
from zoo.training.callbacks.display import figures, headline
from zoo.training.callbacks.seeder import Seeder
from zoo.training.callbacks.signals import StopOnSignal
from zoo.training.cluster import Ranks
from zoo.training.datamodule import TextData
from zoo.training.messages import quiet, short_errors
from zoo.training.module import LanguageModel
from zoo.training.trainer import as_list, make_trainer

_SPLIT = ("path", "val_path", "val_share")
_KEEP_THE_SPLIT = ("data.seq_len", "data.global_batch_size", "data.micro_batch_size", "data.mask_documents")


def parser() -> Parser:
    parser = Parser("validate", "SOURCE [--data.* ...] [--trainer.* ...]", "zoo validate runs/mine --data.path new.txt")
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=SOURCE)
    parser.add_argument("--ckpt_path", metavar="FILE", help="names the source too")
    parser.add_argument("--data.path", metavar="PATH", help="the text; by default a run's own")
    parser.add_argument("--data.val_share", metavar="SHARE", help="the last share that is scored: 0.1, or 1 for all")
    parser.add_argument("--data.seq_len", metavar="N", help="on text, may exceed the context if the positions allow")
    parser.add_argument("--plot", metavar="FILE", help="draw the loss by position into this .png, .svg or .pdf")
    parser.add_argument("--trainer.precision", metavar="P", help="32-true by default")
    parser.epilog = "The other --data.* and --trainer.* options, and --config, are those of `zoo fit`."
    return parser


def main(argv: list[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        parser().print_help()
        return
    settings = Settings(argv if argv[0].startswith("-") else ["--ckpt_path", *argv])
    plot = _take_plot(settings)
    source = _source(settings)
    description, tokenizer = load_description(source)
    file = checkpoint_in(source)
    saved = checkpoint.read(file, verified=False) if file else {}
    stored = _data_settings(saved, source, settings, description)
    config = ZooCLI([*stored, *(one for one in settings if not is_part(one))])
    data_options = config.section("data")
    data_options |= {"tokenizer": tokenizer, "vocab_size": None}
    data = TextData(**data_options)
    objective = None if plot else _own_objective(saved, data)
    if data.has_pairs and not (objective and objective.reads_pairs):
        raise ZooError("Preference pairs can score only a DPO run, against its starting model, and give no --plot.")

    if objective and objective.uses_reference:  # `load` would give the tuned model alone
        checkpoint.verify(saved["path"])
        model = LanguageModel.load_from_checkpoint(saved["path"], map_location="cpu")
    else:
        with config.building():
            net, _ = load(source)
        own_length, net = net.context_length, lengthened(net, data.seq_len)
        if plot:
            model = LossByPosition(net, data.seq_len or own_length)
        else:
            model = _with_objective(net, saved) if objective else LanguageModel(net)
    for module in step_listeners(model) if objective and "run" in saved else ():
        module.begin_step(max(saved["global_step"] - 1, 0), saved["run"]["max_steps"])
    data.fit_to(model.net, training=False)
    _require_same_split(saved, settings, data)

    options = config.section("trainer")
    options |= {"precision": options["precision"] or "32-true", "val_check_interval": None}
    ranks = Ranks()
    stopper = StopOnSignal(ranks)
    with quiet(), short_errors(), stopper.watching():
        trainer = make_trainer(options | {"callbacks": [*as_list(options["callbacks"]), Seeder(0), ranks, stopper]})
        if trainer.is_global_zero:
            print(headline(model.net, data, trainer), *data.notes(), sep="\n", flush=True)
        results = trainer.validate(model, data, verbose=False)
    if trainer.is_global_zero and results:
        print(figures(dict(results[0])))
        if plot and isinstance(model, LossByPosition):
            model.plot(plot, own_length)


def _source(settings: Settings) -> str:
    sources = {str(setting.value) for setting in settings if setting.key == "ckpt_path" and setting.value}
    if len(sources) != 1:
        raise ZooError("Name one model to score, first: zoo validate SOURCE [--data.path PATH]")
    for setting in settings:
        if not setting.source and (setting.key.startswith("model.") or setting.key == "data.tokenizer"):
            raise ZooError(f"--{setting.key} cannot be changed here: the source brings its model and tokenizer.")
    return sources.pop()


def _require_same_split(saved: checkpoint.Checkpoint, given: Settings, data: TextData) -> None:
    """The run's own paths must still give the text that it held out, or text that it trained on might be scored."""
    flags = [setting for setting in given if setting.is_under("data") and not setting.source]
    if "run" not in saved or any(setting.key not in _KEEP_THE_SPLIT for setting in flags):
        return
    stored, key = saved["run"]["identity"], "data.val_path (its text)"
    has_its_paths = all(data.options().get(name) == saved["run"]["config"]["data"].get(name) for name in _SPLIT)
    if has_its_paths and key in stored and flatten(data.identity(), "data.")[key] != stored[key]:
        raise ZooError(
            "The run's corpus no longer gives the text that it held out: a file was changed, added or renamed.\n"
            "Restore it, or name the text to score with --data.path or --data.val_path."
        )


def _own_objective(saved: checkpoint.Checkpoint, data: TextData) -> Any:
    """The class of the run's objective, if it scores this data by something other than the plain cross-entropy."""
    cls: Any = class_and_options(factory_of(saved.get("recipe", {}).get("objective", "NextToken")))[0]
    if cls in (NextToken, MultiTokenPrediction, Distillation) or (cls.reads_pairs and not data.has_pairs):
        return None
    if stored := saved.get("run", {}).get("identity", {}).get(f"{cls.__name__} (its code)"):
        checkpoint.require_same_code(saved, cls, stored)
    return cls


def _with_objective(net: Decoder, saved: checkpoint.Checkpoint) -> LanguageModel:
    model = LanguageModel(net, objective=saved["recipe"]["objective"])
    model.teachers.put_back(saved)
    weights = {key: value for key, value in saved["state_dict"].items() if key.startswith("objective.")}
    model.load_state_dict(weights, strict=False)
    return model


def _data_settings(saved: checkpoint.Checkpoint, source: str, given: Settings, net: Description) -> list[Setting]:
    """The data settings of the source's run that still apply. A model with no run gets about 4,096 tokens per batch."""
    outdated = {"data.chat_template"}  # the tokenizer has it
    if given.has("data.path"):  # the run's way of reading its own files says nothing about these
        outdated |= {"data.val_path", "data.encoding", "data.field", "data.conversations"}
        outdated |= {"data.special_tokens", "data.chat_template_kwargs"}  # the tokenizer has them
    if given.has("data.val_path", "data.val_share"):
        outdated |= {"data.val_path", "data.val_share"}
    stored = stored_settings(saved, source)
    if kept := [setting for setting in stored if setting.is_under("data") and setting.key not in outdated]:
        return kept
    seq_len = ZooCLI(given).config.data.seq_len or net["init_args"].get("context_length", 4096)
    return [Setting("data.global_batch_size", max(1, 4096 // max(seq_len, 1)))]


def _take_plot(settings: Settings) -> Path | None:
    """--plot is this command's own, so it must not reach the settings of `zoo fit`."""
    name = settings.last("plot")
    settings[:] = [setting for setting in settings if setting.key != "plot"]
    if name and Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ZooError(f"--plot takes the name of a .png, .svg or .pdf file, not {name}.")
    return Path(name).expanduser() if name else None
