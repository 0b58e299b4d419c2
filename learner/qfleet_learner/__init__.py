"""Losses, the update step, the batch feed and tabular methods."""
