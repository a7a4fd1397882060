"""Run a function on every shard, combine in a fixed order, and count the cost."""
