model.net:
  tie_head: false
  init: zero
