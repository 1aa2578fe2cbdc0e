model.net:
  tie_head: false
  init: zero
  positions: RotaryPositions
  class_path: NGramGPT
  longest_ngram: 4
  block: ConvDecoderBlock
