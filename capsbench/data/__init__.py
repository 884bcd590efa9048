"""Data sets: fetching, verifying, splitting and augmenting them."""
