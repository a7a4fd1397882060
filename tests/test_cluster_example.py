import re

import numpy as np
from sklearn.svm import LinearSVC

from examples import cluster_fit, squared_hinge
from tests.support import coefficients


def test_the_example_recovers_its_slopes(cluster, capsys):
    cluster_fit.main(cluster.scheduler_address)
    fits = re.findall(r"slopes \[(.*)\]", capsys.readouterr().out)
    found = np.array([slopes.split() for slopes in fits], dtype=float)
    np.testing.assert_allclose(found, [cluster_fit.SLOPES] * 4, atol=0.02)


def test_the_squared_hinge_is_a_linear_svm(cluster):
    model = squared_hinge.main(cluster.scheduler_address)
    X, y = (part.compute() for part in squared_hinge.make_rows())
    svm = LinearSVC(C=1 / (model.alpha * len(y)), intercept_scaling=1e3, tol=1e-10).fit(X, y)
    assert (
        abs(coefficients(model) - coefficients(svm)) < 0.01 * model.coef_table().std_error
    ).all()
