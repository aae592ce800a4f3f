"""The command line. It parses the flags, runs a command, and turns errors into exit statuses."""
