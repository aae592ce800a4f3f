"""Reads text, writes files atomically, and locks and caches them, by path or by URL."""
