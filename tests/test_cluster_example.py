import re

import numpy as np

from examples import cluster_fit


def test_the_example_recovers_its_slopes(cluster, capsys):
    cluster_fit.main(cluster.scheduler_address)
    fits = re.findall(r"slopes \[(.*)\]", capsys.readouterr().out)
    found = np.array([slopes.split() for slopes in fits], dtype=float)
    np.testing.assert_allclose(found, [cluster_fit.SLOPES] * 4, atol=0.02)
