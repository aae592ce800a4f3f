"""Data directories, datasets, tasks and batches."""
