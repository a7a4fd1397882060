"""Model formulas. The text is data: it is parsed, never run."""
