# A small GPT on the default block: about half a minute on two CPU cores.
# With no data.path it trains on the source of Python's standard library.
model:
  net:  # `zoo list` shows every part and option
    d_model: 128
    n_heads: 4
    n_layers: 2
    d_ff: 256
    context_length: 64  # in bytes; a short run learns faster on a short context
  optimizer: muon  # Muon on the blocks' matrices, AdamW on the rest
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32  # sequences per optimizer step
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
