"""One reader for each corpus format. A reader gives all columns, and never chooses among them."""
