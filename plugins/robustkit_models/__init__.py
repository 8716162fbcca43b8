"""Model sources: the built-in architectures for small images, and timm with or without a ConvStem."""
