"""Stacks of blocks, as plain `nn.Module`s."""
