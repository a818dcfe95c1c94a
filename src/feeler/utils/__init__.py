"""Utilities that do not depend on the rest of Feeler."""
