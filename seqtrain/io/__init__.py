"""Text, files and URLs: one way to read, to publish and to lock."""
