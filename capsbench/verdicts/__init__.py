"""What a study and its records show. Pure functions, free of torch; the report only displays them."""
