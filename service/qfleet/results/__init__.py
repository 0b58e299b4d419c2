"""Using a trained policy: scores, videos, exports and reports."""
