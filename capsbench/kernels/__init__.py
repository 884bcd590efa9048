"""Fast forms of the routing passes and of the primary convolution."""
