"""The operations for the CPU."""
