"""`zoo validate`."""

from pathlib import Path

from zoo.cli.architecture import is_part
from zoo.cli.arguments import SOURCE, Parser
from zoo.cli.assemble import stored_settings
from zoo.cli.config import Config
from zoo.cli.settings import Setting, Settings
from zoo.components.roles import Decoder
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.io.loading import checkpoint_in, load
from zoo.models.lengthen import lengthened
from zoo.training.by_position import LossByPosition
from zoo.training.callbacks.display import figures, headline
from zoo.training.callbacks.signals import StopOnSignal
from zoo.training.cluster import Ranks
from zoo.training.datamodule import TextData
from zoo.training.messages import quiet, short_errors
from zoo.training.module import LanguageModel
from zoo.training.strategies import FSDP2Strategy
from zoo.training.trainer import as_list, make_trainer


def parser() -> Parser:
    parser = Parser("validate", "SOURCE [--data.* ...] [--trainer.* ...]", "zoo validate runs/mine --data.path new.txt")
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=SOURCE)
    parser.add_argument("--ckpt_path", metavar="FILE", help="names the source too")
    parser.add_argument("--data.path", metavar="PATH", help="the text; by default a run's own")
    parser.add_argument("--data.val_share", metavar="SHARE", help="the last share that is scored: 0.1, or 1 for all")
    parser.add_argument("--data.seq_len", metavar="N", help="may exceed the model's context, if its positions allow")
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
    net, tokenizer = load(source)
    config = Config([*_data_settings(source, settings, net), *(one for one in settings if not is_part(one))])
    data_options = config.section("data")
    data_options |= {"tokenizer": tokenizer, "vocab_size": None}
    data = TextData(**data_options)
    own_length, net = net.context_length, lengthened(net, data.seq_len)
    data.fit_to(net, training=False)
    by_position = LossByPosition(net, data.seq_len) if plot else None
    options = config.section("trainer")
    options |= {"precision": options["precision"] or "32-true", "val_check_interval": None}
    if options["strategy"] == "fsdp2" or isinstance(options["strategy"], FSDP2Strategy):
        options["strategy"] = "ddp"  # scoring holds no gradients or optimizer state to shard
    ranks = Ranks()
    stopper = StopOnSignal(ranks)
    with quiet(), short_errors(), stopper.watching():
        trainer = make_trainer(options | {"callbacks": [*as_list(options["callbacks"]), ranks, stopper]})
        if trainer.is_global_zero:
            print(headline(net, data, trainer), *data.notes(), sep="\n", flush=True)
        results = trainer.validate(by_position or LanguageModel(net), data, verbose=False)
    if trainer.is_global_zero and results:
        print(figures(dict(results[0])))
        if plot and by_position:
            by_position.plot(plot, own_length)


def _source(settings: Settings) -> str:
    sources = {str(setting.value) for setting in settings if setting.key == "ckpt_path" and setting.value}
    if len(sources) != 1:
        raise ZooError("Name one model to score, first: zoo validate SOURCE [--data.path PATH]")
    for setting in settings:
        if not setting.source and (setting.key.startswith("model.") or setting.key == "data.tokenizer"):
            raise ZooError(f"--{setting.key} cannot be changed here: the source brings its model and tokenizer.")
    return sources.pop()


def _data_settings(source: str, given: Settings, net: Decoder) -> list[Setting]:
    """Those of the source's own run that still apply. A model with no run gets about 4,096 tokens per batch."""
    file, outdated = checkpoint_in(source), set[str]()
    if given.has("data.path"):  # the run's way of reading its own files says nothing about these
        outdated |= {"data.val_path", "data.encoding", "data.field", "data.conversations"}
    if given.has("data.val_path", "data.val_share"):
        outdated |= {"data.val_path", "data.val_share"}
    stored = stored_settings(checkpoint.read(file) if file else None, source)
    if kept := [setting for setting in stored if setting.is_under("data") and setting.key not in outdated]:
        return kept
    seq_len = Config(given).config.data.seq_len or net.context_length
    return [Setting("data.global_batch_size", max(1, 4096 // max(seq_len, 1)))]


def _take_plot(settings: Settings) -> Path | None:
    """--plot is this command's own, so it must not reach the settings of `zoo fit`."""
    name = settings.last("plot")
    settings[:] = [setting for setting in settings if setting.key != "plot"]
    if name and Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ZooError(f"--plot takes the name of a .png, .svg or .pdf file, not {name}.")
    return Path(name).expanduser() if name else None
