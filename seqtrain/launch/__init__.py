"""Starts a job's workers and monitors them, so that they end together."""
