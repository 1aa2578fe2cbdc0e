# A small Mixtral: Llama with eight experts, of which each token uses two.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 176  # shared between a token's experts, so each is 88 wide
    positions: RotaryPositions
    norm: RMSNorm
    block:
      norm: RMSNorm
      attn: {class_path: GroupedQueryAttention, n_kv_heads: 2}
      mlp:
        class_path: MixtureOfExperts
        n_experts: 8
        top_k: 2
        router: {class_path: SoftmaxRouter, balance_loss: 0.01}  # metrics.csv shows this loss, and max_load
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
