"""The roles as Ray actors."""
