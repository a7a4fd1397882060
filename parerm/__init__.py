"""Convex models on sharded data."""

__version__ = "0.1.0"
