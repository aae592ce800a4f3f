"""The model's operations: reference implementations, and fused kernels for CPU, CUDA and XLA."""
