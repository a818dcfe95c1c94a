"""The identifier, which gives `adapt`'s reported estimates and its out-of-distribution flag."""
