"""Trains a classifier through phases, updates and steps."""
