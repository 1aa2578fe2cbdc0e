"""Checkpoints, and Hugging Face folders in both directions."""
