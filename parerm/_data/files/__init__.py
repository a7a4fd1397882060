"""Parquet, delimited text and LIBSVM files as one lazy table."""

from parerm._data.files.piece import Piece
from parerm._data.files.reader import read
from parerm._data.files.table import UNNAMED_INDEX, FileTable

__all__ = ["UNNAMED_INDEX", "FileTable", "Piece", "read"]
