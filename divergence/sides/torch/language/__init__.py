"""Language models: what the transformers library does its own way, and generation."""
