"""Muon with AdamW, and the schedule of their rates. Nothing here knows a model."""
