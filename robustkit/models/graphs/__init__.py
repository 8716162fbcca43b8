"""Captures functions of a model as CUDA graphs, and checks them against eager execution."""
