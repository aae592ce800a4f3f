"""Tells from its first bytes what a file is, for when it is not what was asked for."""

_SIGNATURES = {
    b"MMIDIDX\0\0": "a binarised index (.idx)",
    b"TNTIDX\0\0": "a binarised index (.idx)",
    b"%PDF-": "a PDF document",
    b"PAR1\x15": "a Parquet table",
    b"ARROW1\0": "an Arrow table",
    b"SQLite format 3\0": "an SQLite database",
    b"\x93NUMPY": "a NumPy array",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"{\\rtf1": "a rich text (RTF) document",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!\x1a": "a RAR archive",
    b"\x80\x02": "a Python pickle",
    b"\x80\x04\x95": "a Python pickle",
    b"\x80\x05\x95": "a Python pickle",
    b"version https://git-lfs": "a Git LFS pointer whose content was never fetched",
}


def foreign_kind(head: bytes) -> str | None:
    """A phrase such as "a PDF document", or None if `head` may start plain text."""
    if head.startswith(b"PK\x03\x04"):
        if b"data.pkl" in head:
            return "a PyTorch checkpoint"
        office = b"[Content_Types].xml" in head or b"opendocument" in head or b"xl/" in head
        return "a spreadsheet or an office document" if office else "a zip archive"
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "a tar archive"
    if head.startswith(b"\n") and b"\n\x05<unk>\x15" in head[:200]:
        return "a SentencePiece model"
    return next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)
