"""The model folders of transformers, in both directions. Start with `families.py`."""
