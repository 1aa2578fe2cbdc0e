# Beats shakespeare.yaml on Tiny Shakespeare, in less time: short convolutions, and one layer of attention.
model:
  net:
    class_path: NGramGPT
    longest_ngram: 3
    ngram_rows: 2048
    d_model: 128
    n_heads: 2
    n_layers: 4
    context_length: 512  # only the attention layer pays for a long context
    d_ff: 192
    positions: RotaryPositions
    norm: &norm {class_path: LayerNorm, gain: false, bias: false}  # on a CPU it is faster than RMSNorm
    blocks:
      - &conv {norm: *norm, attn: GatedShortConv, mlp: SwiGLU}
      - {class_path: MixerBlock, norm: *norm, attn: GatedShortConv}
      - class_path: ConvDecoderBlock
        norm: *norm
        attn: {class_path: GroupedQueryAttention, qk_norm: true}
        mlp: SwiGLU
      - *conv
    tie_head: false
    init: zero
  lr: 0.006
  muon_lr: 0.02
  embedding_lr: 0.03
  weight_decay: 0.15  # the run reads a megabyte of text about three times
  momentum: 0.9
  warmup_steps: 0
  decay_share: 0.8
data:
  global_batch_size: 4
trainer:
  max_steps: 1350
  val_check_interval: 450
