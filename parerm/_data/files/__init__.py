"""Parquet, delimited text and LIBSVM files as one lazy table."""

from parerm._data.files.piece import Piece
from parerm._data.files.reader import read
from parerm._data.files.table import FileTable

__all__ = ["FileTable", "Piece", "read"]
