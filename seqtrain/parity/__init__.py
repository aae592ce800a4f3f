"""Whether two runs are one computation: `compare`, `check`, the layer probe, and `plot`."""
