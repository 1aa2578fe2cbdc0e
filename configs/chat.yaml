# Tunes an instruct model on conversations with LoRA, on a laptop. Set data.path, and model.pretrained for another.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # it brings the architecture, the tokenizer and the chat template
  lora: {rank: 8}
  optimizer: adamw
  lr: 1e-3  # adapters take a higher rate than whole weights
  warmup_steps: 3
  decay_share: 0.8
dpo_lr: 1e-4  # replaces model.lr under DPO, where 1e-3 teaches the model to answer nothing
data:
  conversations: true  # so that a file in another form is refused, and not read as text
  seq_len: 256  # a conversation that is longer is left out, and reported
  global_batch_size: 2
trainer:
  max_steps: 20
  num_sanity_val_steps: -1  # score the held-out conversations before training, too
  gradient_clip_val: 1.0
