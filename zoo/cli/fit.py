"""`zoo fit`."""

from zoo.cli.architecture import describe_net, describe_recipe
from zoo.cli.arguments import Parser
from zoo.cli.assemble import assemble
from zoo.cli.config import Config
from zoo.cli.fit_help import help_text
from zoo.cli.fit_summary import print_summary
from zoo.cli.settings import Settings
from zoo.errors import ZooError


def parser() -> Parser:
    example = "zoo fit --config tiny_gpt.yaml --data.path corpus.txt --model.net.block.mlp SwiGLU"
    return Parser("fit", "--config FILE [--config FILE ...] [--KEY VALUE ...]", example)


def main(argv: list[str]) -> None:
    if not argv:
        raise ZooError("Name a config: zoo fit --config tiny_gpt.yaml")
    settings = Settings(argv)
    if any(setting.key in ("h", "help") or setting.key.endswith(".help") for setting in settings):
        print(help_text(parser(), settings))
    elif settings.has("print_config"):
        if settings.last("print_config"):
            raise ZooError("--print_config takes no value: it prints every setting.")
        net = {} if settings.last("model.pretrained") else describe_net(settings)
        print(Config(settings).dump({"net": net} | describe_recipe(settings), settings.plugins), end="")
    else:
        job, config = assemble(settings)
        was_finished = job.finished
        job.train(config)
        if job.trainer.is_global_zero:
            print_summary(job, was_finished, settings.plugins)
