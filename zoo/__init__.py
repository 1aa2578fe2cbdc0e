"""A model zoo for decoder-only transformers. Training lives in `zoo.training`, so that this needs no Lightning."""

from zoo.components.attend import attend
from zoo.components.attention import GroupedQueryAttention, MultiHeadAttention
from zoo.components.block import TransformerDecoderBlock
from zoo.components.cache import KVCache
from zoo.components.context import Context
from zoo.components.conv_block import ConvDecoderBlock
from zoo.components.feedforward import MLP, SwiGLU
from zoo.components.norms import LayerNorm, RMSNorm
from zoo.components.positions import LearnedPositions, Llama3RotaryPositions, NoPositions, RotaryPositions
from zoo.components.recurrence import look_back, recur
from zoo.components.roles import Attention, Block, Decoder, FeedForward, Norm, Positions
from zoo.components.terms import collect
from zoo.inference.generation import generate
from zoo.io.loading import load
from zoo.lab.checks import check
from zoo.models.gpt import GPT
from zoo.models.looped import LoopedGPT
from zoo.models.ngram import NGramGPT
from zoo.registry import register

__all__ = [
    "GPT",
    "MLP",
    "Attention",
    "Block",
    "Context",
    "ConvDecoderBlock",
    "Decoder",
    "FeedForward",
    "GroupedQueryAttention",
    "KVCache",
    "LayerNorm",
    "LearnedPositions",
    "Llama3RotaryPositions",
    "LoopedGPT",
    "MultiHeadAttention",
    "NGramGPT",
    "NoPositions",
    "Norm",
    "Positions",
    "RMSNorm",
    "RotaryPositions",
    "SwiGLU",
    "TransformerDecoderBlock",
    "attend",
    "check",
    "collect",
    "generate",
    "load",
    "look_back",
    "recur",
    "register",
]
