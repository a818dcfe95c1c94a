"""Simulator back ends and the vector environment."""
