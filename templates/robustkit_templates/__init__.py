"""Files that ship with robustkit: recipes."""
