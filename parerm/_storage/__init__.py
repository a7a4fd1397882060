"""The model file, whose format docs/models.md describes."""
