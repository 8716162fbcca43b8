"""Data sources: image directories, parquet, npz, the Hugging Face hub and the digits."""
