# A small SmolLM3: Llama with no positions in every fourth layer.
model:
  net:
    d_model: 96
    n_heads: 4
    n_layers: 4
    context_length: 64
    d_ff: 112
    positions: RotaryPositions
    norm: RMSNorm
    blocks:
      - &rotary
        norm: RMSNorm
        attn: {class_path: GroupedQueryAttention, n_kv_heads: 2}
        mlp: SwiGLU
      - *rotary
      - *rotary
      - <<: *rotary  # this layer finds tokens by their content alone
        attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, positions: NoPositions}
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
