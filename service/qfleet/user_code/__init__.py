"""The user's own modules: finding them, storing them with a run, and trusting them."""
