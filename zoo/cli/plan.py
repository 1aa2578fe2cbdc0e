"""`zoo plan`."""

from typing import Any

from lightning import Trainer

from zoo.cli.architecture import describe_net, describe_recipe, is_net, with_vocabulary
from zoo.cli.arguments import Parser
from zoo.cli.lightning_cli import ZooCLI, with_stored_settings
from zoo.cli.preview import data_of
from zoo.cli.settings import Settings
from zoo.deferred import defer_weights
from zoo.errors import ZooError, require_positive
from zoo.io.loading import load_description
from zoo.models.build import skeleton
from zoo.models.cost import flops_per_token, parameter_counts
from zoo.registry import Description
from zoo.training.datamodule import TextData
from zoo.training.job import divide_batch
from zoo.training.mesh import mesh_of
from zoo.training.messages import quiet
from zoo.training.simulation import PlanningMode, Simulation, simulating
from zoo.training.trainer import in_steps, make_trainer

_USABLE = 0.9  # of a card's memory; the rest is left to CUDA, NCCL and the allocator


def parser() -> Parser:
    example = "zoo plan --config gpt2_124m.yaml --trainer.devices 8 --trainer.strategy fsdp2 --memory 80"
    parser = Parser("plan", "--config FILE [--KEY VALUE ...] [--memory GB]", example)
    parser.add_argument("--memory", type=float, metavar="GB", help="find the largest micro-batch for such a GPU")
    parser.epilog = "The other options are those of `zoo fit`. It plans for GPUs unless --trainer.accelerator is cpu."
    return parser


def main(argv: list[str]) -> None:
    args, configs, rest = parser().parse_with_configs(argv)
    if configs or not rest:
        raise ZooError("Give the settings of `zoo fit`, as in: zoo plan --config gpt2_124m.yaml --trainer.devices 8")
    require_positive(**{"--memory": args.memory})
    layers, saved = with_stored_settings(Settings(rest))
    cli = ZooCLI(layers)
    if not (cli.has_parts and issubclass(cli.classes["data"] or object, TextData)):
        raise ZooError("zoo plan simulates a LanguageModel on a TextData, and this config has another model or data.")
    data, settings, options = data_of(cli, saved), cli.section("model"), cli.section("trainer")
    is_cpu = options.get("accelerator") == "cpu"
    description = _description(cli, settings.pop("pretrained"), data)
    with PlanningMode("cpu" if is_cpu else "cuda") as mode:
        net = skeleton(description, "cpu")
    with defer_weights():  # those of a teacher
        model = cli.classes["model"](net, **settings, **describe_recipe(layers))
    data.fit_to(net)
    data.require_suits(model.objective)

    options = in_steps(options, data)
    with quiet():
        trainer = make_trainer(_without_devices(options, is_cpu))
    mesh = mesh_of(trainer)
    rows, micro_batches = divide_batch(model, data, mesh)

    (total, active), tokens = parameter_counts(net), trainer.max_steps * data.tokens_per_step
    flops = flops_per_token(net, data.seq_len)
    _print("Layout", f"{_layout(trainer, is_cpu)}, {options.get('precision') or trainer.precision}")
    _print("Parameters", f"{total:,}" + (f" ({active:,} active)" if active < total else ""))
    _print("Batch", f"{data.tokens_per_step:,} tokens, in sequences of {data.seq_len:,}")
    _print("Micro-batches", f"{micro_batches} per device and step, of size {rows}")
    _print("Run", f"{trainer.max_steps:,} steps, {tokens:,} tokens")
    _print("Epochs", " ".join(data.plan(trainer.max_steps)) or f"{trainer.max_steps / data.steps_per_epoch:,.2f}")
    _print("FLOPs", f"{flops:.3g} per token, {flops * tokens:.3g} in all")

    print("\nSimulated, not measured. Only tensors are counted, and experts are assumed to be evenly loaded.")
    with quiet(), simulating(model, trainer, mode) as simulation:
        step = simulation.step(rows, data.seq_len, micro_batches)
        peak, state = _size(step.peak_bytes), _size(step.state_bytes)
        _print("Memory per device", f"{peak}, of which weights and optimizer {state}")
        _print("Memory per host", _size(simulation.host_bytes(step)))
        _print("Sent per step", f"{_size(step.bytes_sent)} from each device")
        if args.memory:
            _print(f"With {args.memory:g} GB", _advice(simulation, args.memory * 1e9, data, rows * micro_batches))


def _layout(trainer: Trainer, is_cpu: bool) -> str:
    mesh = mesh_of(trainer)
    if mesh.size == 1:
        return "1 CPU process" if is_cpu else "1 GPU"
    strategy = type(trainer.strategy).__name__.removesuffix("Strategy")
    splits = [f"{name} {n}" for name in ("expert_parallel", "context_parallel") if (n := getattr(mesh, name)) > 1]
    return ", ".join([f"{mesh.size} {'CPU processes' if is_cpu else 'GPUs'}", strategy, *splits])


def _description(cli: ZooCLI, pretrained: str | None, data: TextData) -> Description:
    if not pretrained:
        return with_vocabulary(describe_net(cli.settings), data.tokenizer.vocab_size)
    own, _ = load_description(pretrained)
    description = describe_net(cli.settings, own) if any(map(is_net, cli.settings)) else own
    if "context_length" in (options := description["init_args"]):
        options["context_length"] = max(options["context_length"], data.seq_len)
    return description


def _without_devices(options: dict[str, Any], is_cpu: bool) -> dict[str, Any]:
    """Options for a trainer of the same shape, which starts nothing and needs no GPU."""
    devices = options.get("devices", "auto")
    devices = [one for one in devices.split(",") if one] if "," in str(devices) and type(devices) is str else devices
    count = len(devices) if isinstance(devices, list) else 1 if str(devices) in ("auto", "-1") else devices
    precision = options.get("precision", None if is_cpu else "bf16-mixed")
    precision = "bf16-mixed" if precision in ("16-mixed", "16", 16) else precision  # which takes the same memory
    kept = {name: options.get(name) for name in ("strategy", "num_nodes", "max_steps")}
    return kept | {"accelerator": "cpu", "devices": count, "precision": precision}


def _advice(simulation: Simulation, card: float, data: TextData, share: int) -> str:
    largest = simulation.largest_micro_batch(_USABLE * card, data.seq_len, share)
    if not largest:
        return "not even one sequence fits. Try activation_checkpointing, fsdp2, context_parallel or more devices."
    limit = "with no accumulation" if largest == share else f"and no larger divisor of {share} does"
    return f"--data.micro_batch_size {largest} fits in {_USABLE:.0%} of the memory, {limit}"


def _size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.{1 if n_bytes >= 1e10 else 2}f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.1f} MB"


def _print(name: str, value: str) -> None:
    print(f"{name:19} {value}", flush=True)
