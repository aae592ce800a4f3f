"""What makes the CPU fast."""
