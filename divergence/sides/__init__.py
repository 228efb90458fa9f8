"""The things that are compared: running models, here or in another process, and traces."""
