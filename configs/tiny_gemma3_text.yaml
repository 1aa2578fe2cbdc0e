# A small Gemma 3: norms on queries and keys, and five local layers to each global one.
model:
  net:
    d_model: 80
    n_heads: 4
    n_layers: 6
    context_length: 64
    d_ff: 88
    positions: RotaryPositions
    norm: ZeroCenteredRMSNorm  # its gain is 1 + w
    embedding_scale: 8.944272  # sqrt(d_model)
    blocks:
      - &local
        class_path: SandwichDecoderBlock  # a norm before and after each branch
        norm: ZeroCenteredRMSNorm
        attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, head_norm: ZeroCenteredRMSNorm, window: 16}
        mlp: GatedMLP  # gated by GELU
      - *local
      - *local
      - *local
      - *local
      - <<: *local
        attn:  # sees the whole context, with slower rotations
          class_path: GroupedQueryAttention
          n_kv_heads: 2
          head_norm: ZeroCenteredRMSNorm
          positions: {class_path: RotaryPositions, theta: 1.0e+6}
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
