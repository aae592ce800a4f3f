"""Starts a job's workers, and sees to it that they end together."""
