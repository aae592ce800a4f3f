"""Dictionaries, tokenizers and languages: how text becomes token ids, and ids become text."""
