"""TPUs, through torch_xla. Only `launch`, `environment` and `watch` load without it."""
