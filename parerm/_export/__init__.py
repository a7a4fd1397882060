"""A model outside Python: as a table of weights, and as a query."""
