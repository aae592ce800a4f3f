"""Logs, the run record, gates, comparisons and plots. Imports no torch."""
