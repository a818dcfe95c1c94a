"""Run directories: reading them, writing them, and the training loop that fills them."""
