# A small Mamba-2: state space mixers alone, with no attention and no MLP.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    positions: NoPositions  # a recurrence knows the order
    norm: RMSNorm
    block:
      class_path: MixerBlock
      norm: RMSNorm
      attn: {class_path: Mamba2, state_size: 32}  # its heads together are twice as wide as the model
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
