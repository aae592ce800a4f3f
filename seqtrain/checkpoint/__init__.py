"""Reads, writes, averages and exports checkpoints, and manages the save directory."""
