"""Parallel text: its formats, its flaws, and its way into a data directory."""
