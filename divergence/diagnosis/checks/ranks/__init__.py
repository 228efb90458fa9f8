"""Faults that only a run on several ranks can have."""
