"""Starts sides, in this process or in another. Only this package imports `runtime`."""
