"""Files of many formats as one lazy table."""

from parerm._files.layout import Piece
from parerm._files.reader import read
from parerm._files.table import FileTable

__all__ = ["FileTable", "Piece", "read"]
