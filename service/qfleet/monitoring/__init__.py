"""Showing and recording a run's status."""
