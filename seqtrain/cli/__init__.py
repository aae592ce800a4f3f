"""The command line: flags in, one call down, errors to exit statuses."""
