"""An expansion of dense columns and factors by one compiled loop, which looks at each cell once."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from parerm._design import MOST_GRAM_COLUMNS, Codes, Compiled, Dense, as_doubles, padded_probes
from parerm._kernels import LOSS_CODES
from parerm._shard.backends import CompiledBackend
from parerm._shard.expansion import Expansion, Meat, Request
from parerm._shard.level_sums import MOST_FACTORS, LevelSums
from parerm._shard.leverage import Sampler
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import RowMeans
from parerm._typing import Array
from parerm.losses._family import family_of

# Products of floats take half the time, and put a Gram matrix's entries off by about 1e-7. With no
# eigenvalue below this on a unit diagonal, that is within ROUNDING in every direction.
_LEAST_EIGENVALUE = 0.01
# Smaller mean squares may have lost rows to underflow.
_LEAST_SQUARE = 1e-14
# A few milliseconds of work, after which Python may see a Ctrl-C.
_BLOCK_CELLS = 3_000_000


class Plan(NamedTuple):
    """As ``struct plan`` in the loops."""

    weight_scale: float
    flat_below: float
    has_hessian: bool
    counts_live_rows: bool
    has_meat: bool
    in_floats: bool
    slope_factor: float
    least_size: float


def can_fuse(shard: Shard, model: Model, request: Request) -> bool:
    dense, factors = shard.design.dense, shard.design.without_dense().parts
    return (
        isinstance(model.backend, CompiledBackend)
        and bool(family_of(model.loss).compiled_as)
        and (dense is None or len(dense.terms) < MOST_GRAM_COLUMNS)
        and all(isinstance(part, Codes) for part in factors)
        and len(factors) <= MOST_FACTORS
        and not len(request.basis.replaced)
        and len(shard) > 0
    )


def expand_fused(
    shard: Shard, model: Model, theta: Array, request: Request, sampler: Sampler | None
) -> Expansion:
    # The loop sees weights of about 1, which floats can hold.
    mean_weight = shard.weight / len(shard) or 1.0
    share = mean_weight / model.total_weight
    with np.errstate(over="ignore", invalid="ignore"):
        totals, matrices, (gradient, first) = _sums(
            shard, model, theta, request, sampler, mean_weight
        )
        loss, size, slope_square, curvature = (share * totals[:4]).tolist()
        # The loop leaves Pearson's statistic at 0 for the losses that it does not form it for.
        pearson = share * totals[6] or np.nan
        hessian = meat = None
        if request.hessian:
            hessian = np.multiply(matrices[0], share, out=matrices[0])
        if request.meat:
            outer = np.multiply(matrices[-1], share**2, out=matrices[-1])
            meat = Meat(outer, share**2 * first, share**2 * totals[5])
        return Expansion(
            point=theta,
            centre=model.centre,
            n_rows=len(shard),
            loss=loss,
            gradient=share * gradient,
            hessian=hessian,
            plain_diagonal=None if hessian is None else hessian.diagonal().copy(),
            meat=meat,
            means=RowMeans(size, slope_square, curvature, pearson, int(totals[4])),
        )


def _sums(
    shard: Shard,
    model: Model,
    theta: Array,
    request: Request,
    sampler: Sampler | None,
    mean_weight: float,
) -> tuple[Array, list[Array], Array]:
    """The loop's totals, the matrices that were asked for, and two products with residuals."""
    dense = shard.design.dense or Dense(np.empty((len(shard), 0)), np.empty(0, dtype=np.intp))
    positions, code = np.append(dense.terms, 0), LOSS_CODES[family_of(model.loss).compiled_as]
    probes = None if sampler is None else padded_probes(sampler.probes)
    coef = theta[positions] if probes is None else probes[positions]
    levels = LevelSums(shard.design.without_dense(), len(positions), theta, probes)
    plan = Plan(
        1.0 / mean_weight,
        request.flat_below,
        request.hessian is not None,
        request.hessian == "gram",
        request.meat,
        # Only a whole matrix can show that it bears rounding.
        request.may_round and shard.design.without_dense().parts == (),
        *((0.0, 0.0) if sampler is None else (sampler.slope_factor, sampler.least_size)),
    )
    kinds = np.flatnonzero([plan.has_hessian, plan.has_meat]).tolist()
    shapes = (7,), (len(kinds), len(positions), len(positions)), (2, len(positions))
    totals, grams, own_products = sums = [np.zeros(shape) for shape in shapes]
    size = max(_BLOCK_CELLS // (len(positions) + 8 * len(shard.design.parts)), 1)
    for start in range(0, len(shard), size):
        block = slice(start, start + size)
        given = shard.target, shard.weights, shard.repeats, shard.offset
        rows = [None if vector is None else as_doubles(vector[block]) for vector in given]
        columns = Compiled.of(dense.take(block), model.centre)
        rows += [None, None] if sampler is None else sampler.next_rows(len(columns.values))
        while True:
            own = [np.zeros(shape) for shape in shapes]
            columns.expand(coef, as_doubles(plan), *rows, *levels.arguments(block), *own, code)
            if not plan.in_floats or all(_bears_rounding(m, len(columns.values)) for m in own[1]):
                break
            plan = plan._replace(in_floats=False)
        for total, part in zip(sums, own, strict=True):
            total += part
    matrices, products = (
        [np.zeros((len(theta), len(theta))) for _ in kinds],
        np.zeros((2, len(theta))),
    )
    for matrix, gram, kind in zip(matrices, grams, kinds, strict=True):
        matrix[np.ix_(positions, positions)] = gram
        levels.fill_matrix(matrix, kind, positions)
    products[:, positions] = own_products
    levels.fill_products(products)
    return totals, matrices, products


def _bears_rounding(gram: Array, n_rows: int) -> bool:
    """If each block's matrix does, so does their sum."""
    if not (np.isfinite(gram).all() and gram.diagonal().min() >= _LEAST_SQUARE * n_rows):
        return False
    return not lapack.dpotrf(gram - np.diag(_LEAST_EIGENVALUE * gram.diagonal()))[1]
