"""The model file, whose format docs/reference.md describes."""
