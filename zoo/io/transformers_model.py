"""Any zoo model as a transformers model. Only the stub in a `--remote_code` export imports this."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import CausalLMOutputWithPast

from zoo.components.cache import KVCache
from zoo.components.roles import Decoder
from zoo.errors import ZooError
from zoo.files import read_json
from zoo.io import remote
from zoo.io.dtypes import float_dtype
from zoo.models.caching import decodes_from_cache, switch_lengths

_CACHE = ALL_CACHE_NAMES[0]  # `cache`, or `past_key_values` in earlier versions
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_OTHER_INPUTS = ("inputs_embeds", "position_ids", "output_attentions", "output_hidden_states")


class ZooConfig(PreTrainedConfig):
    model_type = remote.MODEL_TYPE


class ZooForCausalLM(PreTrainedModel, GenerationMixin):
    """`net` is the zoo model. The cache is zoo's `KVCache`, which also holds the states of recurrent mixers."""

    config_class = ZooConfig
    _is_stateful = True  # so that transformers refuses assisted generation, which would rewind the cache

    def __init__(self, config: ZooConfig, net: Decoder) -> None:
        super().__init__(config)
        self.net, self._switches = net, switch_lengths(net)

    @classmethod
    def from_pretrained(cls, source: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """zoo builds the model. transformers would leave empty whatever a part computes and does not save."""
        device = kwargs.get("device_map") or "cpu"
        if kwargs.get("quantization_config") or not isinstance(device, str | int | torch.device) or device == "auto":
            raise ZooError("A zoo model loads unquantised onto one device, such as device_map='cuda'.")
        folder = Path(source)
        if not folder.is_dir():
            folder = Path(snapshot_download(source, **{name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}))
        folder /= kwargs.get("subfolder") or ""
        stored = read_json(folder / "config.json")
        config = kwargs.get("config") or ZooConfig.from_pretrained(folder)
        dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
        config.dtype = float_dtype(stored["dtype"] if dtype == "auto" else dtype)

        remote.load_users_parts(folder)
        model = cls(config, remote.read_model(str(folder), stored, config.dtype))
        model.generation_config = GenerationConfig.from_pretrained(folder)
        return torch.nn.Module.to(model, device).eval()

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise ZooError("A zoo model is written by `zoo export`. To keep this one as it is, copy its folder.")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As in transformers, `attention_mask` also covers the cached tokens, and `labels` are not yet shifted."""
        for name in _OTHER_INPUTS:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ZooError(f"A zoo model does not take {name}.")
        cache = kwargs.get(_CACHE, kwargs.get("past_key_values"))
        if cache is None and use_cache and self._takes_cache:
            cache = KVCache(self.net.context_length)
        mask = None if attention_mask is None else attention_mask[:, -input_ids.size(1) :].bool()
        logits = self._logits(input_ids, None if mask is None or mask.all() else mask, cache, logits_to_keep == 1)
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        outputs: dict[str, Any] = {"loss": loss, "logits": logits[:, -logits_to_keep:], _CACHE: cache}
        return CausalLMOutputWithPast(**outputs)

    def _logits(self, tokens: Tensor, mask: Tensor | None, cache: KVCache | None, last_only: bool) -> Tensor:
        if self._takes_cache:
            return self.net(tokens, attention_mask=mask, cache=cache, last_only=last_only)
        if mask is None:
            return self.net(tokens)
        rows = torch.cat([self.net(row[is_token][None])[0] for row, is_token in zip(tokens, mask, strict=True)])
        return rows.new_zeros(*tokens.shape, rows.size(-1)).index_put((mask,), rows)

    @cached_property
    def _takes_cache(self) -> bool:
        """A user's decoder may take no cache. It is then given each row alone, and whole."""
        return decodes_from_cache(self.net)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """A cache starts small. Once it is full, a larger one reads the text again, or its end past the context."""
        cache, length = kwargs.get(_CACHE), input_ids.size(1)
        if length > self.net.context_length:
            cache, input_ids = None, input_ids[:, -self.net.context_length :]
        for switch in self._switches:
            if switch + 1 in ([length] if attention_mask is None else attention_mask.sum(1).tolist()):
                cache = None
        if kwargs.get("use_cache", True) and self._takes_cache and (cache is None or cache.capacity < length):
            cache = KVCache(min(4 * length, self.net.context_length))
        new = input_ids[:, cache.length :] if cache else input_ids
        return {"input_ids": new, "attention_mask": attention_mask, "logits_to_keep": 1, _CACHE: cache}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _reorder_cache(self, cache: KVCache, beams: Tensor) -> KVCache:
        cache.reorder(beams)
        return cache
