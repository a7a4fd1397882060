"""HC2 to CR3 as the textbooks have them, from the whole hat matrix."""

import numpy as np


def adjusted(design, residuals, clusters, contrasts, power):
    """The contrasts' errors and Satterthwaite's degrees of freedom.

    The design's rows are multiplied by the root of the curvature, and the residuals divided by it.
    """
    inverse = np.linalg.pinv(design, rcond=1e-9)
    left, responses = np.eye(len(design)) - design @ inverse, contrasts @ inverse
    clusters, scores, forms = np.asarray(clusters), [], []
    for rows in (np.flatnonzero(clusters == label) for label in np.unique(clusters)):
        values, vectors = np.linalg.eigh(left[np.ix_(rows, rows)])
        scaled = vectors * np.where(values > 1e-9, values, np.inf) ** -power
        weights = responses[:, rows] @ scaled @ vectors.T
        scores.append(weights @ residuals[rows])
        forms.append(weights @ left[rows])
    grams = np.einsum("gjn,hjn->jgh", forms, forms, optimize=True)
    df = np.einsum("jgg->j", grams) ** 2 / np.square(grams).sum(axis=(1, 2))
    return np.sqrt(np.square(scores).sum(axis=0)), df
