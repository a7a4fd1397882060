"""The table of coefficients, the report, and the words for what went wrong."""
