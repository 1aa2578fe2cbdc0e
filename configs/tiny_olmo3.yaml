# A small Olmo 3: OLMo 2 with a window in three layers of four.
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
      - &local
        class_path: OutputNormDecoderBlock
        norm: RMSNorm
        attn: {class_path: FullNormAttention, n_kv_heads: 2, window: 16}
        mlp: SwiGLU
      - *local
      - *local
      - <<: *local
        attn: {class_path: FullNormAttention, n_kv_heads: 2}  # sees the whole context
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
