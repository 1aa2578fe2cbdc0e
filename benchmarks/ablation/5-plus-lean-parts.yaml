model.net:
  tie_head: false
  init: zero
  positions: RotaryPositions
  norm: {class_path: RMSNorm, gain: false}
  block:
    norm: {class_path: RMSNorm, gain: false}
    attn: {bias: false}
    mlp: {activation: relu2, bias: false}
  class_path: NGramGPT
  longest_ngram: 4
