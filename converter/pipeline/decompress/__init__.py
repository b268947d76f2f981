"""Telling whether compression is all that sets a file apart from its source."""
