# The lowest loss on a megabyte of text in under three minutes on two CPU cores.
model:
  net:
    d_model: 128
    n_heads: 2
    n_layers: 3
    context_length: 256
    d_ff: 256
    positions: RotaryPositions
    norm: &norm {class_path: RMSNorm, gain: false}
    block:
      class_path: ConvDecoderBlock
      norm: *norm
      attn: GroupedQueryAttention
      mlp: SwiGLU
    tie_head: false
    init: zero
  lr: 0.006
  muon_lr: 0.02
  embedding_lr: 0.05
  weight_decay: 0.15  # the run reads such a text four times
  momentum: 0.9
  warmup_steps: 0
  decay_share: 0.8
data:
  global_batch_size: 8
trainer:
  max_steps: 2000
  val_check_interval: 500
