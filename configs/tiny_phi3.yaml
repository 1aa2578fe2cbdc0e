# A small Phi-3: Mistral that rotates three quarters of each head, as Phi-4-mini does.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 176
    positions: {class_path: RotaryPositions, share: 0.75}  # the other channels carry no position
    norm: RMSNorm
    block:
      norm: RMSNorm
      attn:
        class_path: GroupedQueryAttention
        n_kv_heads: 2
        window: 32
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
