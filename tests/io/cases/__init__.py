"""Tiny configs for each family. Every module here has a table `CASES`, from a `model_type` to its options."""

import copy
import importlib
import pkgutil
import random

import transformers


class OneOf:
    """An option's values. Successive draws go through all of them, in an order of the option's own."""

    def __init__(self, *values):
        self.values = values

    def draw(self, name, number):
        return random.Random(name).sample(self.values, len(self.values))[number % len(self.values)]


BOTH = OneOf(True, False)
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": BOTH,
    "pad_token_id": None,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
LLAMA = SIZES | {"num_key_value_heads": OneOf(1, 2, 4), "head_dim": OneOf(8, 12), "rms_norm_eps": OneOf(1e-6, 0.1)}

PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0, "original_max_position_embeddings": 16}


def all_cases():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {name: options for module in modules for name, options in module.CASES.items()}


def n_draws(options):
    return max([3, *(len(value.values) for value in options.values() if isinstance(value, OneOf))])


def tiny_config(name, number=0, **changes):
    options = {
        key: value.draw(name + key, number) if isinstance(value, OneOf) else value
        for key, value in all_cases()[name].items()
    }
    return transformers.AutoConfig.for_model(name, **copy.deepcopy(options | changes))
