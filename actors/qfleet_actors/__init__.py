"""Environments, exploration, rollouts and evaluation episodes."""
