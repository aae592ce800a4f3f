"""Beam search, sampling and scoring."""
