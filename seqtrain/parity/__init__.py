"""Compares runs, checkpoints and whole jobs, and plots their curves."""
