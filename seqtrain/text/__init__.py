"""Reading the text files that people really have."""
