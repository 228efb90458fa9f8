"""Watches a pass of a torch model: its layer boundaries, ops, state and gradients."""
