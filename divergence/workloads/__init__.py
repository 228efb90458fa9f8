"""Chooses the sides and the steps for each command, and stores what they leave."""
