"""Agents: the pure functions that act, and their deployed and stored forms."""
