"""Showing that two models compute the same thing, or where they part."""
