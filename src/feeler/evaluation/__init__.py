"""Evaluation: trials, scores, statistics and report data."""
