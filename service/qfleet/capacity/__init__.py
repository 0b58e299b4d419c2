"""Whether a config fits its environment and its machines."""
