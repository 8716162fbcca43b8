"""Calls plugins to assemble a config, a data set, a model or an attack."""
