"""Checkpoints: our format, fairseq's, and the save directory."""
