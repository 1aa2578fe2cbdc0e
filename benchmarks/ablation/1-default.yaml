model.net: GPT
