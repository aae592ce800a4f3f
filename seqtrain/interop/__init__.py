"""The formats of fairseq, transformers and CTranslate2, in both directions."""
