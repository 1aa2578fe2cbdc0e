# A small GPT-NeoX, as in Pythia: attention and MLP side by side.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 192
    positions: {class_path: RotaryPositions, share: 0.25}  # rotates a quarter of each head
    block: ParallelDecoderBlock  # both branches read the same input
    tie_head: false
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
