"""Pages, tables, figures and exported models."""
