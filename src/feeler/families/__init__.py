"""Families: a simulator and the ranges of the parameters that vary."""
