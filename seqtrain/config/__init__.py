"""Typed settings. Each option is declared once, as a field of a group."""
