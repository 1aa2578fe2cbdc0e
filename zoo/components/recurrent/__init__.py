"""Mixers that take the attention's slot, train in linear time, and decode from a state of constant size."""
