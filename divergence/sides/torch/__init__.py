"""Runs torch models. No other package imports torch, and this one needs only torch and NumPy."""
