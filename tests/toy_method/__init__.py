"""A method written outside the package: a policy on the correlation between actions and observation changes."""
