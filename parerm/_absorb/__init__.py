"""Absorbed factors: fixed effects that are fitted, but are no terms of the table."""
