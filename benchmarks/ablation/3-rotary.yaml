model.net:
  tie_head: false
  init: zero
  positions: RotaryPositions
