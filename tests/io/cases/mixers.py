"""The families with experts or recurrent mixers."""

from tests.io.cases import BOTH, LINEAR, LLAMA, PLAIN, SIZES, YARN, OneOf

_TOP_K = {"num_experts_per_tok": OneOf(1, 2, 3)}
_QWEN_EXPERTS = _TOP_K | {
    "num_experts": OneOf(4, 5),
    "moe_intermediate_size": 12,
    "norm_topk_prob": BOTH,
    "num_hidden_layers": 4,
    "decoder_sparse_step": OneOf(1, 2),
    "mlp_only_layers": OneOf(None, [1], [0, 2]),
}
_DELTA, _FULL = "linear_attention", "full_attention"
_QWEN_HYBRID = LLAMA | {
    "head_dim": OneOf(8, 16),
    "attention_bias": BOTH,
    "num_hidden_layers": 4,
    "layer_types": OneOf(None, [_FULL, _DELTA, _DELTA, _FULL], [_DELTA, _FULL] * 2),
    "rope_parameters": OneOf(PLAIN, PLAIN | {"partial_rotary_factor": 1.0}, YARN | {"partial_rotary_factor": 0.5}),
    "linear_num_key_heads": OneOf(2, 3),
    "linear_num_value_heads": 6,
    "linear_key_head_dim": OneOf(4, 8),
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": OneOf(2, 4),
}

CASES = {
    "mixtral": LLAMA
    | _TOP_K
    | {"num_local_experts": OneOf(3, 4), "sliding_window": OneOf(None, 5), "rope_parameters": OneOf(None, LINEAR)},
    "qwen3_moe": LLAMA
    | _QWEN_EXPERTS
    | {"attention_bias": BOTH, "use_sliding_window": BOTH, "sliding_window": 5, "rope_parameters": OneOf(PLAIN, YARN)},
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_next": _QWEN_HYBRID | _QWEN_EXPERTS | {"shared_expert_intermediate_size": OneOf(12, 20)},
    "lfm2": SIZES
    | {
        "num_key_value_heads": OneOf(1, 2, 4),
        "norm_eps": OneOf(1e-5, 0.1),
        "num_hidden_layers": 3,
        "full_attn_idxs": OneOf([1], [0, 2], [2], None),
        "conv_L_cache": OneOf(2, 3, 4),
        "conv_bias": BOTH,
        "block_auto_adjust_ff_dim": OneOf(True, True, False),
        "block_ffn_dim_multiplier": OneOf(1.0, 1.3),
        "block_multiple_of": 10,
        "rope_parameters": OneOf(None, PLAIN),
    },
    "gpt_oss": LLAMA
    | _TOP_K
    | {
        "num_local_experts": 4,
        "attention_bias": BOTH,
        "sliding_window": 5,
        "layer_types": OneOf(None, [_FULL, "sliding_attention"], [_FULL, _FULL]),
        "swiglu_limit": OneOf(7.0, 0.5),
        "swiglu_alpha": OneOf(1.702, 1.0),
        "rope_parameters": OneOf(None, PLAIN, YARN),
    },
    "deepseek_v3": SIZES
    | _TOP_K
    | {
        "num_key_value_heads": 4,
        "rms_norm_eps": OneOf(1e-6, 0.1),
        "num_hidden_layers": 3,
        "first_k_dense_replace": OneOf(0, 1, 2),
        "kv_lora_rank": 10,
        "q_lora_rank": OneOf(None, 12),
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": OneOf(4, 8),
        "v_head_dim": OneOf(6, 9),
        "rope_interleave": BOTH,
        "attention_bias": BOTH,
        "rope_parameters": OneOf(
            PLAIN, YARN, YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}
        ),
        "n_routed_experts": 12,
        "n_shared_experts": OneOf(1, 2),
        "moe_intermediate_size": 8,
        "n_group": OneOf(3, 4),
        "topk_group": OneOf(1, 2, 3),
        "norm_topk_prob": BOTH,
        "routed_scaling_factor": OneOf(1.0, 2.5),
    },
    "mamba2": {key: SIZES[key] for key in SIZES.keys() - {"intermediate_size", "num_attention_heads"}}
    | {
        "expand": 3,
        "num_heads": 12,
        "head_dim": 8,
        "state_size": OneOf(4, 7),
        "n_groups": OneOf(1, 3, 12),
        "conv_kernel": OneOf(2, 4),
        "use_bias": BOTH,
        "use_conv_bias": OneOf(True, True, False),
        "layer_norm_epsilon": OneOf(1e-5, 0.1),
        "chunk_size": 16,
    },
}
