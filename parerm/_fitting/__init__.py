"""The steps of a fit: open, check, load, solve and finish."""
