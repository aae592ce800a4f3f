"""The checkpoints of fairseq, in both directions."""
