import pandas as pd
import pytest

from parerm._files import read


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file, and give its path."""

    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load():
    """Read every piece, and give each column as a list with None for missing."""

    def load(paths, use=None, **options):
        table = read(paths, **options)
        use = table.columns if use is None else use
        frames = [piece.load() for piece in table._pieces(use)]
        return {
            name: [None if pd.isna(value) else value for frame in frames for value in frame[name]]
            for name in use
        }

    return load
