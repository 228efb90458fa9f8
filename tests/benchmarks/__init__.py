"""Measurements behind the tables in docs/. They download models, so `make test` does not run them."""
