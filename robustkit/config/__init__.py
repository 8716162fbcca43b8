"""The settings schema, its layers and defaults, recipes and the run directory."""
