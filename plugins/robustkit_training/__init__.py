"""Training objectives, and plugins that combine with any objective."""
