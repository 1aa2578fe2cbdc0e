# GPT-2 small, for GPUs: 5 billion tokens at half a million per step. Set data.path.
model:
  net:
    vocab_size: 50304  # 50,257 rounded up to a multiple of 128, which GPUs multiply faster
    d_model: 768
    n_heads: 12
    n_layers: 12
    context_length: 1024
    block:
      mlp: {activation: gelu_tanh}
  lr: 0.002
  muon_lr: 0.01
  weight_decay: 0.01
  warmup_steps: 100
  compile: true
data:
  tokenizer: openai-community/gpt2
  val_share: 0.001
  global_batch_size: 512
  micro_batch_size: 32
trainer:
  max_steps: 10000
  val_check_interval: 500
  gradient_clip_val: 1.0
