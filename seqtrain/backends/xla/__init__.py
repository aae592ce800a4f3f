"""TPUs, through torch_xla. Only `environment` loads without it."""
