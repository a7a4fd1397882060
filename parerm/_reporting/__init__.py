"""Fitted models as text, tables and figures."""
