"""The measures behind scripts/benchmark and scripts/benchmark_gpu."""
