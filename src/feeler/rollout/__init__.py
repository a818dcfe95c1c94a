"""Collecting transitions from a vector environment."""
