"""Follows two scripts to their end, by the summaries of their steps."""
