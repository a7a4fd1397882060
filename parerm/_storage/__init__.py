"""The model file, whose format docs/models.md describes."""

from parerm._storage.file import load, save, write

__all__ = ["load", "save", "write"]
