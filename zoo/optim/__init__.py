"""Optimizers, their parameter groups and the schedules of their rates. Nothing here knows a model."""
