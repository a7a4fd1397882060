"""Fits from sums, without all their rows: sites' shares, and updates."""
