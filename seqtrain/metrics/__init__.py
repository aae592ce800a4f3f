"""Sends metrics to the log, the metrics file, trackers, gates and CI reports, without torch."""
