"""Holding whole jobs and checkpoints against each other."""
