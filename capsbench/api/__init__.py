"""The library as users call it. The command line calls the same functions."""
