"""Plugins that insert modules after a backbone's stages."""
