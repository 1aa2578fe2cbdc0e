"""From files to batches of tokens. Nothing here knows a model."""
