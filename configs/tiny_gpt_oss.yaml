# A small gpt-oss: attention sinks, a window in every other layer, and clamped experts.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 176  # shared between a token's experts
    positions: RotaryPositions  # the real ones stretch them, with YaRNRotaryPositions
    norm: RMSNorm
    blocks:
      - norm: RMSNorm
        attn: {class_path: SinkAttention, n_kv_heads: 2, bias: true, window: 16}
        mlp: &experts
          class_path: ClampedMixtureOfExperts
          n_experts: 8
          top_k: 2
          bias: true
          router: {class_path: SoftmaxRouter, bias: true}
      - norm: RMSNorm
        attn: {class_path: SinkAttention, n_kv_heads: 2, bias: true}
        mlp: *experts
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
