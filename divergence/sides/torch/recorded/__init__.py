"""Records the ops of a script's call, and replays those. The script's own Python never runs a second time."""
