"""The evaluation protocols and analyses of the ShapePuri and DFM papers."""
