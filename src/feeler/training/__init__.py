"""Training phases, and what the methods share to build them."""
