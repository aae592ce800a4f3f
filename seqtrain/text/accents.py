"""Letters that are written as a base and a separate accent, as macOS and PDF readers do."""

import unicodedata

HOW_TO_COMPOSE = "Convert the text to Unicode NFC, for example with: uconv -x nfc"


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def has_loose_accents(text: str) -> bool:
    """NFC also replaces and splits a few characters, which ordinary text holds; those pass."""
    return not text.isascii() and len(composed(text)) < len(text)
