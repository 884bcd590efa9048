"""The built-in routers. Each file here is one router, named after the file."""
