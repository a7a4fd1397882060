"""An independent solver: Newton's method on one face at a time, with an exact line search."""

import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import splu


def derivatives(family, y, eta):
    """The loss's first and second derivatives, of shapes (n, q) and (n, q, q)."""
    if family == "multinomial":
        chances = special.softmax(eta, axis=1)
        second = chances[:, :, None] * (np.eye(eta.shape[1]) - chances[:, None])
        return chances - np.eye(eta.shape[1])[y], second
    eta = eta[:, 0]
    first, second = {
        "gaussian": lambda: (eta - y, np.ones(len(y))),
        "huber": lambda: (np.clip(eta - y, -1.345, 1.345), 1e-12 + (abs(eta - y) <= 1.345)),
        "binomial": lambda: (
            np.where(y > 0, -special.expit(-eta), special.expit(eta)),
            special.expit(eta) * special.expit(-eta),
        ),
        "poisson": lambda: (np.exp(eta) - y, np.exp(eta)),
        "gamma": lambda: (1 - y * np.exp(-eta), y * np.exp(-eta)),
        "tweedie": lambda: (
            np.exp(eta / 2) - y * np.exp(-eta / 2 * (y > 0)),
            (np.exp(eta / 2) + y * np.exp(-eta / 2 * (y > 0))) / 2,
        ),
    }[family]()
    return first[:, None], second[:, None, None]


class Reference:
    """Coefficients have a row for each term, the intercept first, and a column for each output."""

    def __init__(self, family, X, y, weights, alpha=0.0, l1_ratio=0.0):
        self.family, self.y, self.shares = family, y, weights / weights.sum()
        self.q = q = int(y.max()) + 1 if family == "multinomial" else 1
        head = X[:200].toarray() if sparse.issparse(X) else X[:200]
        self.centre = np.append(0.0, np.median(head, axis=0))
        ones = np.ones((len(y), 1))
        if sparse.issparse(X):
            shift = sparse.csr_array(ones) @ sparse.csr_array(self.centre[None])
            self.Z = sparse.hstack([ones, X], format="csr") - shift
        else:
            self.Z = np.hstack([ones, X]) - self.centre
        strength = np.repeat(alpha * (np.arange(len(self.centre)) > 0), q)
        self.ridge, self.lasso = strength * (1 - l1_ratio), strength * l1_ratio
        # Only differences between classes matter, so pin what no penalty pins.
        self.free = (q == 1) | (strength > 0) | (np.arange(len(strength)) % q > 0)

    def _theta(self, coef):
        theta = np.array(coef, dtype=float)
        theta[0] += self.centre @ theta
        return (theta - ~self.free.reshape(theta.shape)[:, :1] * theta[:, :1]).ravel()

    def _eta(self, theta):
        return self.Z @ theta.reshape(-1, self.q)

    def _gram(self, weights):
        if sparse.issparse(self.Z):
            return sparse.csc_array(self.Z.T @ (self.Z * weights[:, 0]))
        gram = np.empty((self.Z.shape[1], self.q) * 2)
        for a, b in np.ndindex(self.q, self.q):
            gram[:, a, :, b] = self.Z.T @ (self.Z * weights[:, a, b, None])
        return gram.reshape(len(self.free), -1)

    def _solver(self, hessian, face):
        matrix = sparse.csc_array(hessian + sparse.diags_array(self.ridge))[face][:, face]
        scale = sparse.diags_array(1 / np.sqrt(matrix.diagonal() + 1e-300))
        unit = scale @ matrix @ scale + 1e-15 * sparse.eye_array(len(face))
        factors = splu(sparse.csc_array(unit), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
        return lambda right: scale @ factors.solve(scale @ right)

    def minimiser(self, start):
        theta = self._theta(start)
        for _ in range(2000):
            eta = self._eta(theta)
            first, second = derivatives(self.family, self.y, eta)
            smooth = (self.Z.T @ (self.shares[:, None] * first)).ravel() + self.ridge * theta
            signs = np.where(theta == 0, -np.sign(smooth), np.sign(theta))
            gradient = smooth + self.lasso * signs
            hessian = self._gram(self.shares[:, None, None] * second)
            moving = self.free & ((theta != 0) | (abs(smooth) > self.lasso * (1 + 1e-9)))
            while True:
                step, face = np.zeros(len(theta)), np.flatnonzero(moving)
                step[face] = -self._solver(hessian, face)(gradient[face])
                contrary = (self.lasso > 0) & (theta == 0) & (step * signs < 0)
                if not contrary.any():
                    break
                moving &= ~contrary
            with np.errstate(divide="ignore", invalid="ignore"):
                kinks = np.where((self.lasso > 0) & (theta * step < 0), -theta / step, np.inf)
            change = self._eta(step)
            # The step's size, by the gain that it promises and by the noise of that gain.
            noise = np.linalg.norm(self.shares * (first * change).sum(axis=1))
            spread = np.sum(self.shares**2 * np.square(first).sum(axis=1))
            gain = -(gradient @ step) * (self.shares @ second[:, 0, 0])
            is_done = gain <= 1e-16 * spread or -(gradient @ step) <= 1e-8 * noise
            length = self._length(theta, step, eta, change, signs, kinks.min())
            is_lost_in_rounding = (abs(length * step) <= 1e-14 * abs(theta)).all()
            if (is_done and length < 1.5) or is_lost_in_rounding:
                coef = theta.reshape(-1, self.q).copy()
                coef[0] -= self.centre @ coef
                return coef
            theta = np.where(kinks <= length, 0.0, theta + length * step)
        raise AssertionError("the reference fit did not converge")

    def _length(self, theta, step, eta, change, signs, most):
        """Where the slope changes sign, by doubling and bisection."""

        def slope(length):
            with np.errstate(over="ignore", invalid="ignore"):
                first = derivatives(self.family, self.y, eta + length * change)[0]
                penalty = self.ridge * (theta + length * step) + self.lasso * signs
                return self.shares @ (first * change).sum(axis=1) + penalty @ step

        low, high, length, steepest = 0.0, np.inf, min(1.0, most), abs(slope(0.0))
        for _ in range(200):
            found = slope(length)
            if abs(found) <= 0.01 * steepest or (found < 0 and length == most):
                return length
            low, high = (length, high) if found < 0 else (low, length)
            if high - low <= 1e-3 * low:
                break
            length = min(2 * length, most) if high == np.inf else (low + high) / 2
        return low

    def distance(self, found, truth, n_numbers):
        """The most HC0 errors by which a coefficient, or a row's predictor, is off."""
        theta, gap = self._theta(truth), self._theta(found) - self._theta(truth)
        first, second = derivatives(self.family, self.y, self._eta(theta))
        face = np.flatnonzero(self.free & ((theta != 0) | (gap != 0)))
        hessian = self._gram(self.shares[:, None, None] * second)
        n_terms, rng = len(self.centre), np.random.default_rng(0)
        # Of a wide model, the first terms, those furthest off and some others.
        worst = np.argsort(-abs(gap).reshape(n_terms, -1).max(axis=1))[:20]
        terms = np.unique(np.r_[np.arange(min(n_terms, 20)), worst, rng.integers(n_terms, size=20)])
        if self.lasso.any() and not self.ridge.any() and n_terms > n_numbers + 1:
            # L1 alone can leave a tie between the intercept and a factor's levels.
            terms = np.arange(1, n_numbers + 1)
        contrasts = np.zeros((len(terms), n_terms))
        contrasts[np.arange(len(terms)), terms] = 1.0
        contrasts[terms == 0] -= self.centre
        rows = self.Z[rng.integers(len(self.y), size=20)]
        contrasts = np.vstack([contrasts, rows.toarray() if sparse.issparse(rows) else rows])
        between = np.eye(self.q)[1:] - np.eye(self.q)[0] if self.q > 1 else np.eye(1)
        contrasts = np.kron(contrasts, between)
        directions = np.zeros(contrasts.T.shape)
        directions[face] = self._solver(hessian, face)(contrasts.T[face])
        errors = np.empty(len(contrasts))
        for k, direction in enumerate(directions.T):
            scores = (first * self._eta(direction)).sum(axis=1)
            errors[k] = np.linalg.norm(self.shares * (scores - self.shares @ scores))
        rounding = 1e-9 * abs(contrasts) @ abs(theta) + 1e-300
        return float(np.max(abs(contrasts @ gap) / np.maximum(errors, rounding)))
