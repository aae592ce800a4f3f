"""Decoding: beam search, sampling and scoring."""
