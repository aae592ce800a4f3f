"""The fast forms for the CPU."""
