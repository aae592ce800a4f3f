"""Logs, the record, trackers, reports and gates. Imports no torch."""
