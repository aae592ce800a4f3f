"""The `evaluate` command: scores, faults and comparisons of models, and the noise in a corpus."""
