"""Errors, files, limits and stored records: what every other folder builds on."""
