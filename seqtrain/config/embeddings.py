"""Embeddings beyond a plain table."""

from dataclasses import dataclass

from seqtrain.config.options import Options


@dataclass(kw_only=True)
class NgramOptions(Options):
    """Character n-gram source embeddings."""
