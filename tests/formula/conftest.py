import numpy as np
import pandas as pd
import pytest
from scipy import special


@pytest.fixture(scope="module")
def rows():
    rng, n_rows = np.random.default_rng(0), 1200
    frame = pd.DataFrame(
        {
            "g": rng.choice(["b", "a", "c"], n_rows),
            "h": rng.choice(["u", "v"], n_rows),
            "month": rng.choice([1, 2, 10], n_rows),
            "x": rng.uniform(1, 9, n_rows),
            "z": rng.normal(3, 2, n_rows),
            "flag": rng.random(n_rows) < 0.4,
        }
    )
    eta = 0.2 * frame.x * (frame.g == "c") - 0.3 * frame.z + 0.5 * frame.flag + 0.5
    frame["y"] = (rng.random(n_rows) < special.expit(eta)).astype(int)
    frame["delay"] = 15 + 10 * (eta + rng.logistic(size=n_rows))
    return frame
