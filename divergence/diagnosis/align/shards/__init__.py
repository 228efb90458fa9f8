"""Puts the ranks' shards together, so that runs with different layouts can be judged as two whole ones."""
