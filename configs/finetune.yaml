# Fine-tunes a pretrained model on a laptop. Set model.pretrained and data.path.
model:
  pretrained: distilbert/distilgpt2  # it brings the architecture and the tokenizer
  optimizer: adamw  # the optimizer that such models were trained with
  lr: 1e-4
  warmup_steps: 10
  decay_share: 0.8
data:
  seq_len: 128
  global_batch_size: 8
trainer:
  max_steps: 100
  num_sanity_val_steps: -1  # score the whole validation split before training, too
  gradient_clip_val: 1.0
