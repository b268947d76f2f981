"""The command line: all printing, progress bars and exit codes."""
