"""Renders the effect of plugins and attacks on images."""
