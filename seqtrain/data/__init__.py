"""Dictionaries, tokenizers, datasets and batches."""
