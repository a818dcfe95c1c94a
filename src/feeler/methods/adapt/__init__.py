"""The default method: a policy, its probe and an estimator of the task, all learned in one phase."""
