"""The speed benchmark: plain against tuned, in one process, on random images."""
