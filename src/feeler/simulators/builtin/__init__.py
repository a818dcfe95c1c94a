"""The dynamics and objectives of the built-in families."""
