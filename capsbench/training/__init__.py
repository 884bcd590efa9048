"""Training and measuring a network. Nothing here reads or writes a run's files."""
