"""A model zoo for decoder-only transformers. Training lives in `zoo.training`, so that this needs no Lightning."""

from zoo.batch import Batch
from zoo.checks import check
from zoo.components.attend import attend, attend_to_memory
from zoo.components.attention import (
    CrossAttention,
    DifferentialAttention,
    FullNormAttention,
    GroupedQueryAttention,
    MultiHeadAttention,
    OutputGateAttention,
    SinkAttention,
)
from zoo.components.block import CrossDecoderBlock, TransformerDecoderBlock
from zoo.components.block_variants import (
    ConvDecoderBlock,
    FeedForwardBlock,
    MixerBlock,
    OutputNormDecoderBlock,
    ParallelDecoderBlock,
    SandwichDecoderBlock,
    ScaledDecoderBlock,
)
from zoo.components.cache import KVCache
from zoo.components.context import Context
from zoo.components.experts import (
    ClampedMixtureOfExperts,
    LatentMixtureOfExperts,
    MixtureOfExperts,
    UngatedMixtureOfExperts,
)
from zoo.components.feedforward import MLP, GatedMLP, SwiGLU
from zoo.components.gemma4 import (
    Gemma4DecoderBlock,
    NormedMixtureOfExperts,
    NormedSoftmaxRouter,
    SharedKVAttention,
    ValueNormAttention,
)
from zoo.components.latent_attention import LatentAttention
from zoo.components.norms import LayerNorm, RMSNorm, ZeroCenteredRMSNorm
from zoo.components.positions import (
    ALiBiPositions,
    LearnedPositions,
    LinearRotaryPositions,
    Llama3RotaryPositions,
    LongRotaryPositions,
    NoPositions,
    ProportionalRotaryPositions,
    RotaryPositions,
    YaRNRotaryPositions,
)
from zoo.components.recur import look_back, recur
from zoo.components.recurrent import GatedDeltaNet, GatedShortConv, KimiDeltaAttention, Mamba2
from zoo.components.roles import Attention, Block, Decoder, FeedForward, MemoryAttention, Norm, Positions
from zoo.components.routers import Router, SigmoidRouter, SoftmaxRouter
from zoo.components.sparse_attention import Indexer, SparseLatentAttention
from zoo.components.terms import collect
from zoo.deferred import defer_weights
from zoo.inference.generation import generate
from zoo.io.checkpoint import consolidate
from zoo.io.loading import load
from zoo.lab.probes.tasks import Task
from zoo.models.gpt import GPT
from zoo.models.gpt_variants import LoopedGPT, NGramGPT
from zoo.models.recording import record
from zoo.models.transformer import Transformer
from zoo.objectives import DPO, Distillation, MultiTokenPrediction, NextToken, Objective
from zoo.optim import optimizers as _optimizers  # noqa: F401 (it registers those of torch)
from zoo.optim.muon import Muon
from zoo.optim.schedules import Cosine, Schedule, WarmupStableDecay
from zoo.optim.whole_matrices import map_matrices
from zoo.registry import register

__all__ = [
    "DPO",
    "GPT",
    "MLP",
    "ALiBiPositions",
    "Attention",
    "Batch",
    "Block",
    "ClampedMixtureOfExperts",
    "Context",
    "ConvDecoderBlock",
    "Cosine",
    "CrossAttention",
    "CrossDecoderBlock",
    "Decoder",
    "DifferentialAttention",
    "Distillation",
    "FeedForward",
    "FeedForwardBlock",
    "FullNormAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "GatedShortConv",
    "Gemma4DecoderBlock",
    "GroupedQueryAttention",
    "Indexer",
    "KVCache",
    "KimiDeltaAttention",
    "LatentAttention",
    "LatentMixtureOfExperts",
    "LayerNorm",
    "LearnedPositions",
    "LinearRotaryPositions",
    "Llama3RotaryPositions",
    "LongRotaryPositions",
    "LoopedGPT",
    "Mamba2",
    "MemoryAttention",
    "MixerBlock",
    "MixtureOfExperts",
    "MultiHeadAttention",
    "MultiTokenPrediction",
    "Muon",
    "NGramGPT",
    "NextToken",
    "NoPositions",
    "Norm",
    "NormedMixtureOfExperts",
    "NormedSoftmaxRouter",
    "Objective",
    "OutputGateAttention",
    "OutputNormDecoderBlock",
    "ParallelDecoderBlock",
    "Positions",
    "ProportionalRotaryPositions",
    "RMSNorm",
    "RotaryPositions",
    "Router",
    "SandwichDecoderBlock",
    "ScaledDecoderBlock",
    "Schedule",
    "SharedKVAttention",
    "SigmoidRouter",
    "SinkAttention",
    "SoftmaxRouter",
    "SparseLatentAttention",
    "SwiGLU",
    "Task",
    "Transformer",
    "TransformerDecoderBlock",
    "UngatedMixtureOfExperts",
    "ValueNormAttention",
    "WarmupStableDecay",
    "YaRNRotaryPositions",
    "ZeroCenteredRMSNorm",
    "attend",
    "attend_to_memory",
    "check",
    "collect",
    "consolidate",
    "defer_weights",
    "generate",
    "load",
    "look_back",
    "map_matrices",
    "record",
    "recur",
    "register",
]
