"""Turns parallel text into a data directory: filters, subwords, binarising and the report."""
