"""The rows of one shard, and the sums over them. Sums add across shards."""
