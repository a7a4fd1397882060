"""Any input into shards, with one schema for all."""
