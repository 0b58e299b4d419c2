"""Sending a run to a cluster's Jobs API."""
