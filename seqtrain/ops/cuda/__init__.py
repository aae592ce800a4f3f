"""Fast forms for CUDA: torch's own fused operations, and our Triton kernels."""
