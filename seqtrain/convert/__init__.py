"""Models in the formats of fairseq, transformers and CTranslate2."""
