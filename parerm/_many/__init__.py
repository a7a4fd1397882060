"""Many models from one read: a model for each target, for each group, or for both."""
