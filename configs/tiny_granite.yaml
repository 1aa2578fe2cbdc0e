# A small Granite: Llama with constant factors, which let one learning rate suit many widths.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 176
    positions: RotaryPositions
    norm: RMSNorm
    embedding_scale: 12.0
    logit_scale: 0.5
    block:
      class_path: ScaledDecoderBlock
      residual_scale: 0.22  # on what each branch adds to the stream
      norm: RMSNorm
      attn:
        class_path: GroupedQueryAttention
        n_kv_heads: 2
        scale: 0.03125  # 1 / head_dim, in place of 1 / sqrt(head_dim)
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
