"""Data, the training loop, objectives and evaluation."""
