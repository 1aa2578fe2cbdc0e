"""A config's architecture at the size of a probe."""

from collections.abc import Collection

import torch

from zoo.errors import ZooError
from zoo.lab.probes.tasks import Task
from zoo.models.build import build
from zoo.registry import Description, find, options

WIDTH = 64


def small_net(net: Description, task: Task, kept: Collection[str] = ()) -> Description:
    """The same parts and depth, narrow, with the fewest heads from two up that the parts allow.

    The sizes named in `kept` stay as they are, and so do the parts' own options, such as `window` or `d_expert`.
    """
    own, known = net["init_args"], options(find(net["class_path"]))
    heads = [own["n_heads"]] if "n_heads" in kept else range(2, max(2, own.get("n_heads", 2)) + 1)
    for n_heads in heads:
        d_model = own["d_model"] if "d_model" in kept else n_heads * max(16, WIDTH // n_heads // 8 * 8)
        sizes = {"d_model": d_model, "n_heads": n_heads, "d_ff": own["d_ff"] if "d_ff" in kept else 2 * d_model}
        sizes |= {"vocab_size": task.vocab_size, "context_length": task.length}
        small = net | {"init_args": own | {name: size for name, size in sizes.items() if name in known}}
        try:
            with torch.no_grad():
                build(small)(torch.zeros(1, 1, dtype=torch.int64))
            return small
        except ZooError as error:
            refusal = (
                f"{error}\nThat is at the probe's size: --model.net.d_model {d_model} --model.net.n_heads {n_heads}."
            )
    raise ZooError(refusal)
