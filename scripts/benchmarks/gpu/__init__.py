"""The bundle, the steps and the races behind scripts/benchmark_gpu."""
