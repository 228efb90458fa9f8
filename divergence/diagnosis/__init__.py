"""Judges recordings. Nothing here runs a model."""
