"""Compressed experience, its priorities, and the rate limiter."""
