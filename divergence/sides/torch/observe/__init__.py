"""Records models while the user's own code drives them. Nothing is replaced, reseeded or moved."""
