"""Runs recorded work again: one call alone, in other arithmetic, or op by op."""
