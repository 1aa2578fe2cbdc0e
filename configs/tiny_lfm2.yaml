# A small LFM2: two layers of gated short convolutions to one of attention.
model:
  net:
    d_model: 96
    n_heads: 4
    n_layers: 3
    context_length: 64
    d_ff: 144
    positions: RotaryPositions
    norm: RMSNorm
    blocks:
      - &convolution
        norm: RMSNorm
        attn: {class_path: GatedShortConv, kernel_size: 3}  # sees this token and the two before it
        mlp: SwiGLU
      - *convolution
      - norm: RMSNorm
        attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, head_norm: RMSNorm}
        mlp: SwiGLU
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
