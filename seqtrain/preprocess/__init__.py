"""From parallel text to a data directory: corpus readers, filters, binarising and the report."""
