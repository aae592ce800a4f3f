"""The operations for CUDA: torch's fused kernels, and ours in Triton."""
