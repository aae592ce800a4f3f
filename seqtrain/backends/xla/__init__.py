"""The TPU backend, which uses torch_xla. Only `environment` can be imported without it."""
