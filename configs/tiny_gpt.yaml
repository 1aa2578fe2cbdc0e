# A small GPT on the default block: under a minute on two CPU cores.
# With no data.path it trains on the source of Python's standard library.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 3
    context_length: 128
  optimizer: muon
data:
  global_batch_size: 16
trainer:
  max_steps: 100
  val_check_interval: 50
  gradient_clip_val: 1.0
