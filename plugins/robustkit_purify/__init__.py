"""Input transforms that are applied before the model at test time."""
