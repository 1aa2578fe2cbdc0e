# The quickest way to a trained model of bytes: a few seconds on two CPU cores.
model:
  net:
    class_path: NGramGPT  # most of the gain; see docs/compare.md
    longest_ngram: 4
    d_model: 64
    n_heads: 2
    n_layers: 2
    context_length: 32
    d_ff: 128
    positions: RotaryPositions
    tie_head: false
    init: zero
  lr: 0.02
  muon_lr: 0.05
  embedding_lr: 0.12
  betas: [0.6, 0.95]
  momentum: 0.85
  warmup_steps: 0
data:
  global_batch_size: 32
trainer:
  max_steps: 120
