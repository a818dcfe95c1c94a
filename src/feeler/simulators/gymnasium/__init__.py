"""The Gymnasium back end. Worker processes import this package, so the modules that they use must not import JAX."""
