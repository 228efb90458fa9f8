"""Reads what the user named, as far as that needs no framework."""
