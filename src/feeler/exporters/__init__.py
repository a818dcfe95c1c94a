"""Exporting an agent for deployment without Feeler."""
