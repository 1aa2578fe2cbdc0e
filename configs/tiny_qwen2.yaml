# A small Qwen2: Llama with biases on queries, keys and values.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 176
    positions: RotaryPositions
    norm: RMSNorm
    block:
      norm: RMSNorm
      attn:
        class_path: GroupedQueryAttention
        n_kv_heads: 2
        bias: true
        out_bias: false  # but none on the output projection
      mlp: SwiGLU
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
