"""Trains the embedded `mini` model: `python -m training.train_mini --out DIR`."""
