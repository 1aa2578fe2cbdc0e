"""Opens this model in transformers. It needs zoo, whose package is called decoder-zoo."""

from zoo.io.transformers_model import ZooConfig, ZooForCausalLM  # noqa: F401
