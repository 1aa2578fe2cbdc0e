# The sizes and training of speedrun.yaml, which every variant in this folder shares.
model:
  net: {d_model: 64, n_heads: 2, n_layers: 2, context_length: 32, d_ff: 128}
  lr: 0.02
  muon_lr: 0.05
  embedding_lr: 0.12
  betas: [0.6, 0.95]
  momentum: 0.85
  warmup_steps: 0
data: {global_batch_size: 32}
trainer: {max_steps: 120}
