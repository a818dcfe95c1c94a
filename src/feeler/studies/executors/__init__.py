"""Executors, which train and score the runs of a study."""
