"""MuJoCo simulators, stepped as a batch on threads."""
