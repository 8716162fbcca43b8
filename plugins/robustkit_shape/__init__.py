"""ShapePuri's shape encoders: a map of the object's geometry, fused into the adversarial image."""
