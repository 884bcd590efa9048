"""Run records and the folders that hold them. Free of torch."""
