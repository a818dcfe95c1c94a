"""Wrappers that apply to any back end."""
