"""Attack infrastructure: `Threat`, `Target`, model probing, gradient repair and the attack runner."""
