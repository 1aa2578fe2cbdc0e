# A small Qwen3.5: three layers of Gated DeltaNet to one of gated attention.
model:
  net:
    d_model: 80
    n_heads: 2
    n_layers: 4
    context_length: 64
    d_ff: 112
    positions: {class_path: RotaryPositions, share: 0.25}  # only the attention reads them
    norm: ZeroCenteredRMSNorm
    blocks:
      - &recurrent
        norm: ZeroCenteredRMSNorm
        attn: GatedDeltaNet  # a state of constant size, in place of a cache that grows
        mlp: SwiGLU
      - *recurrent
      - *recurrent
      - norm: ZeroCenteredRMSNorm
        attn: {class_path: OutputGateAttention, n_kv_heads: 1, head_norm: ZeroCenteredRMSNorm}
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
