"""Fitting a family's parameters to logs of the real system, by replaying the logged actions in its simulator."""
