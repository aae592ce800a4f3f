"""The Trainer, its parts and its callbacks."""
