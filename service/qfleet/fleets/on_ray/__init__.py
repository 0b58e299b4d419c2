"""The roles as Ray actors. Nothing outside this package imports Ray."""
