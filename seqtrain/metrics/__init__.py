"""Where metrics go: the log, the record, trackers, gates and CI reports. Imports no torch."""
