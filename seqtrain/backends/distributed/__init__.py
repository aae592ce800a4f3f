"""Many workers on CPUs or GPUs, over torch.distributed."""
