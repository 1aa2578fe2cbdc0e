# A small Gemma 2: norms around each branch, soft caps, and a window in every other layer.
model:
  net:
    d_model: 128
    n_heads: 4
    n_layers: 2
    context_length: 64
    d_ff: 176
    positions: RotaryPositions
    norm: ZeroCenteredRMSNorm  # its gain is 1 + w
    embedding_scale: 11.313708  # sqrt(d_model)
    logit_cap: 30.0  # tanh keeps the logits within this, as softcap does the scores
    blocks:
      - &local
        class_path: SandwichDecoderBlock
        norm: ZeroCenteredRMSNorm
        attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, softcap: 50.0, window: 32}
        mlp: GatedMLP  # gated by GELU
      - <<: *local
        attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, softcap: 50.0}
  muon_lr: 0.03
  lr: 0.006
  momentum: 0.9
data:
  global_batch_size: 32
trainer:
  max_steps: 400
  val_check_interval: 200
  gradient_clip_val: 1.0
