"""Optimisers, schedules, precision and clipping."""
