"""Devices and workers, behind one protocol."""
