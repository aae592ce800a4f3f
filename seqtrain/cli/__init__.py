"""One module a command: flags in, one call down, errors to exit statuses."""
