"""Floating-point formats and error measures, on NumPy alone."""
