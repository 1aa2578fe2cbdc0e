# A low loss on a megabyte of text in a few minutes on two CPU cores.
model:
  net:
    class_path: NGramGPT
    longest_ngram: 2
    ngram_rows: 1024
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
  weight_decay: 0.15  # the run reads such a text three times
  momentum: 0.9
  warmup_steps: 0
  decay_share: 0.8
data:
  global_batch_size: 8
trainer:
  max_steps: 1500
  val_check_interval: 375
