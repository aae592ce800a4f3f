"""Reads parallel text from the file formats that corpora come in."""
