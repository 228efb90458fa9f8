"""Says why a result is wrong, what that costs and what cures it. Nothing here can bring agreement."""
