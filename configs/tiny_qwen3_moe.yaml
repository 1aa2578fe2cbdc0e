# A small Qwen3-MoE: norms on queries and keys, and many narrow experts.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    positions: RotaryPositions
    norm: RMSNorm
    block:
      norm: RMSNorm
      attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, head_norm: RMSNorm}
      mlp: {class_path: MixtureOfExperts, n_experts: 16, top_k: 4, d_expert: 40}  # the real ones use 8 of 128
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
