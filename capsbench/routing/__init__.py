"""What routers are made of, and how they are found. The routers themselves are in `variants/`."""
