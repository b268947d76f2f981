"""Importing, passes, writers and parity checks. Results come back as dataclasses."""
