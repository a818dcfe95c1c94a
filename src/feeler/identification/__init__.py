"""Trajectories logged on a real system. This package does not depend on agents."""
