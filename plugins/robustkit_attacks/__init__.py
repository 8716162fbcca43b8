"""Attack plugins for training and evaluation."""
