from tests.io.cases import BOTH, LINEAR, LLAMA, PLAIN, SIZES, YARN, OneOf

LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EVERY_SCALING = OneOf(
    PLAIN,
    LINEAR,
    LLAMA3,
    YARN,
    YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.5},
    YARN | {"attention_factor": 0.8, "beta_fast": 1.5},
    YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
)
SLIDING, FULL = "sliding_attention", "full_attention"

ROTARY = LLAMA | {"rope_parameters": OneOf(PLAIN, YARN, LINEAR), "hidden_act": OneOf("silu", "silu", "gelu")}
QWEN = ROTARY | {"use_sliding_window": BOTH, "sliding_window": 5, "max_window_layers": OneOf(0, 1, 1)}
LOCAL_AND_GLOBAL = {
    "num_hidden_layers": 6,
    "sliding_window": 5,
    "attention_bias": BOTH,
    "layer_types": OneOf(None, [FULL, FULL, SLIDING, FULL, SLIDING, SLIDING], [SLIDING] * 6, [FULL] * 6),
    "rope_parameters": OneOf(None, *({FULL: full, SLIDING: PLAIN} for full in (LINEAR, YARN))),
}
GEMMA = {"query_pre_attn_scalar": OneOf(3, 12), "final_logit_softcapping": OneOf(None, 2.0, 30.0)}

CASES = {
    "gpt2": {key: value for key, value in SIZES.items() if key != "intermediate_size"}
    | {
        "n_inner": OneOf(None, 40),
        "activation_function": OneOf("gelu_new", "gelu", "relu2"),
        "layer_norm_epsilon": OneOf(1e-5, 0.1),
    },
    "llama": ROTARY | {"rope_parameters": EVERY_SCALING, "attention_bias": BOTH, "mlp_bias": BOTH},
    "mistral": ROTARY | {"sliding_window": OneOf(None, 5, 7)},
    "qwen2": QWEN,
    "qwen3": QWEN | {"attention_bias": BOTH},
    "gpt_neox": SIZES
    | {
        "use_parallel_residual": BOTH,
        "attention_bias": BOTH,
        "rotary_pct": OneOf(0.25, 0.5, 1.0),
        "rope_parameters": OneOf(PLAIN, LINEAR, YARN),
        "hidden_act": OneOf("gelu", "gelu_fast"),
        "layer_norm_eps": OneOf(1e-5, 0.1),
    },
    "gemma2": LLAMA
    | GEMMA
    | {"sliding_window": 5, "attention_bias": BOTH, "attn_logit_softcapping": OneOf(None, 1.0, 50.0)},
    "gemma3_text": LLAMA | GEMMA | LOCAL_AND_GLOBAL,
    "olmo2": ROTARY | {"attention_bias": BOTH},
    "olmo3": LLAMA | LOCAL_AND_GLOBAL,
    "smollm3": ROTARY
    | {
        "num_hidden_layers": 3,
        "no_rope_layer_interval": OneOf(2, 3),
        "no_rope_layers": OneOf(None, None, [0, 1, 1]),
        "use_sliding_window": BOTH,
        "sliding_window": 5,
        "attention_bias": BOTH,
        "mlp_bias": BOTH,
    },
    "phi3": LLAMA | {"sliding_window": OneOf(None, 5), "partial_rotary_factor": OneOf(1.0, 0.5), "rope_theta": 30.0},
    "granite": ROTARY
    | {
        "embedding_multiplier": OneOf(1.0, 12.0),
        "attention_multiplier": OneOf(0.125, 1.0),
        "residual_multiplier": OneOf(1.0, 0.22, 2.0),
        "logits_scaling": OneOf(1.0, 6.0),
        "attention_bias": BOTH,
        "mlp_bias": BOTH,
    },
}
