"""The backends for CPU, CUDA and XLA, and their data parallelism."""
