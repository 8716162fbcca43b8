"""Enumerates, plans and runs ablations."""
