"""The dtypes in which a model is loaded or exported, by name."""

import torch

from zoo.errors import require_choice

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def float_dtype(dtype: torch.dtype | str, option: str = "dtype") -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    require_choice(option, name, _DTYPES)
    return _DTYPES[name]


def weight_dtype(dtype: torch.dtype | str, option: str = "dtype") -> torch.dtype:
    """For inference, weights can also be int8."""
    name = str(dtype).removeprefix("torch.")
    require_choice(option, name, [*_DTYPES, "int8"])
    return _DTYPES.get(name, torch.int8)
