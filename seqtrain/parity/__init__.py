"""Tools that show whether two runs agree: `check`, `compare`, `plot` and `selftest`."""
