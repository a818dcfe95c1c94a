"""Spaces, schemas and settings, which all other packages share."""
