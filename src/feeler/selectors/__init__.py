"""Selectors, which choose the task of each training trial."""
