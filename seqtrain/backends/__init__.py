"""A device and its data parallelism."""
