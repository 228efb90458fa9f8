"""Keras 3 on TensorFlow, JAX or torch, and Keras 2. Nothing here imports one before a model needs it."""
