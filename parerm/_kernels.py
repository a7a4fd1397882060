"""Numba loops over dense columns, which centre each cell as they read it and copy nothing.

Importing this module takes half a second, so only large fits do. All loops share one file
because Numba's cache notices a change only in the file of the function that is called.

A matrix arrives as ``cells``, a flat view of its memory, and ``step``, the distance between its
rows or, if ``by_column``, between its columns. The loops read four rows or columns at once, which
keeps four streams of memory in flight. Indices are unsigned so that no check for negative ones
stops a loop from being vectorised.
"""

from __future__ import annotations

import logging
import math
import os
import platform
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic

from parerm._typing import Array

if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
    raise ImportError(
        f"NUMBA_DISABLE_JIT is set for a worker on {platform.node()}, but not for the program that "
        "runs the fit. Set it for both, or for neither."
    )

F = TypeVar("F", bound=Callable[..., Any])

LOSS_CODES = {"gaussian": 0, "binomial": 1, "poisson": 2}

_EXP_SERIES = np.array([1.0 / math.factorial(k) for k in range(13, -1, -1)])
_ATANH_SERIES = np.array([2.0 / (2 * k + 1) for k in range(17, -1, -1)])
# The first has so few bits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_GRAM_ROWS = 128
# Twelve registers of sums, in AVX-512 or in AVX2. The bits do not depend on the patch's shape.
_PATCH_ROWS, _PATCH_COLUMNS = 6, 16 if binding.get_host_cpu_features().get("avx512f") else 8
_index: Any = np.uint64
_UNCACHED: dict[str, Any] = {}


def _jit(function: F, **options: Any) -> F:
    options |= {"nogil": True, "error_model": "numpy"}
    _UNCACHED[function.__name__] = numba.njit(function, **options)
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:  # no folder for the cache is writable
        return cast(F, _UNCACHED[function.__name__])


def run(name: str, *arguments: Any) -> Any:
    """Call a loop. A damaged cache, or a full disk, costs a compilation and not the fit."""
    loop = globals()[name]
    try:
        return loop(*arguments)
    except Exception as error:
        if loop is _UNCACHED[name]:
            raise
        logging.getLogger("parerm").warning(
            "Compiling without Numba's cache in %s, which failed (%r). Make room there, or "
            "delete its files.",
            loop.stats.cache_path,
            error,
        )
        globals().update(_UNCACHED)
        return _UNCACHED[name](*arguments)


def _in_order(function: F) -> F:
    return _jit(function, fastmath={"contract"}, forceinline=True)


def _pasted(function: F) -> F:
    """Copied into its caller before compiling, so that constant arguments unroll its loops."""
    return _jit(function, inline="always")


def _summing(function: F) -> F:
    """Its sums may be reordered. Infinity and NaN keep their meaning."""
    return _jit(function, fastmath={"contract", "reassoc", "nsz"})


@_in_order
def _less(cell: Any, centre: float) -> Any:
    """Apart from the sums, so that the centre is never moved past one of them."""
    return np.float64(cell) - centre


@_pasted
def _series(coefficients: Array, x: float) -> Any:
    """A polynomial with an even number of coefficients, the highest first."""
    odd, even, square = 0.0, 0.0, x * x
    for k in range(len(coefficients) // 2):
        odd = odd * square + coefficients[2 * k]
        even = even * square + coefficients[2 * k + 1]
    return odd * x + even


@_in_order
def _exp(x: float) -> Any:
    """The C library's takes one number at a time, and five times as long."""
    halvings = np.floor(x * (1.0 / math.log(2.0)) + 0.5)
    rest = x - halvings * _LN2_HIGH - halvings * _LN2_LOW
    exponent = np.float64(halvings + (2.0**52 + 1023)).view(np.int64)
    power = _series(_EXP_SERIES, rest) * np.int64(exponent << 52).view(np.float64)
    return 0.0 if x < -708.0 else np.inf if x > 709.0 else power


@_in_order
def _log1p(x: float) -> Any:
    """For x from 0 to 1."""
    ratio = x / (2.0 + x)
    return ratio * _series(_ATANH_SERIES, ratio * ratio)


@_in_order
def evaluate_loss(code: int, y: Array, eta: Array, values: Array) -> None:
    """Write each row's loss to ``values``, and its derivative over ``eta``."""
    if code == 0:
        for i in range(len(y)):
            eta[i] -= y[i]
            values[i] = 0.5 * eta[i] * eta[i]
    elif code == 1:
        for i in range(len(y)):
            odds, is_likely = _exp(-abs(eta[i])), eta[i] >= 0
            miss, chance = (1.0 if is_likely else 0.0) - y[i], odds / (1.0 + odds)
            values[i] = _log1p(odds) + miss * eta[i]
            eta[i] = miss - (chance if is_likely else -chance)
    else:
        for i in range(len(y)):
            mean = _exp(eta[i])
            values[i] = mean - y[i] * eta[i]
            eta[i] = mean - y[i]


@_in_order
def _four(first: int, gap: int) -> tuple[Any, Any, Any, Any]:
    return _index(first), _index(first + gap), _index(first + 2 * gap), _index(first + 3 * gap)


@_summing
def add_products(
    cells: Array, step: int, by_column: bool, centre: Array, coef: Array, out: Array
) -> None:
    """``out += (X - centre) coef``."""
    n_rows, width = len(out), len(centre)
    if by_column:
        for j in range(0, width - 3, 4):
            a, b, c, d = _four(j * step, step)
            ma, mb, mc, md = centre[j], centre[j + 1], centre[j + 2], centre[j + 3]
            va, vb, vc, vd = coef[j], coef[j + 1], coef[j + 2], coef[j + 3]
            for i in range(_index(n_rows)):
                left = _less(cells[a + i], ma) * va + _less(cells[b + i], mb) * vb
                out[i] += left + _less(cells[c + i], mc) * vc + _less(cells[d + i], md) * vd
        for j in range(width - width % 4, width):
            for i in range(_index(n_rows)):
                out[i] += _less(cells[_index(j * step) + i], centre[j]) * coef[j]
        return
    quarter = n_rows // 4
    for i in range(quarter):
        a, b, c, d = _four(i * step, quarter * step)
        sa = sb = sc = sd = 0.0
        for j in range(_index(width)):
            sa += _less(cells[a + j], centre[j]) * coef[j]
            sb += _less(cells[b + j], centre[j]) * coef[j]
            sc += _less(cells[c + j], centre[j]) * coef[j]
            sd += _less(cells[d + j], centre[j]) * coef[j]
        a, b, c, d = _four(i, quarter)
        out[a], out[b], out[c], out[d] = out[a] + sa, out[b] + sb, out[c] + sc, out[d] + sd
    for i in range(4 * quarter, n_rows):
        for j in range(width):
            out[i] += _less(cells[i * step + j], centre[j]) * coef[j]


@_summing
def add_transposed_products(
    cells: Array, step: int, by_column: bool, centre: Array, by: Array, out: Array
) -> None:
    """``out += (X - centre)' by``."""
    n_rows, width = len(by), len(centre)
    if by_column:
        for j in range(0, width - 3, 4):
            a, b, c, d = _four(j * step, step)
            sa = sb = sc = sd = 0.0
            for i in range(_index(n_rows)):
                sa += _less(cells[a + i], centre[j]) * by[i]
                sb += _less(cells[b + i], centre[j + 1]) * by[i]
                sc += _less(cells[c + i], centre[j + 2]) * by[i]
                sd += _less(cells[d + i], centre[j + 3]) * by[i]
            a, b, c, d = _four(j, 1)
            out[a], out[b], out[c], out[d] = out[a] + sa, out[b] + sb, out[c] + sc, out[d] + sd
        for j in range(width - width % 4, width):
            sa = 0.0
            for i in range(_index(n_rows)):
                sa += _less(cells[_index(j * step) + i], centre[j]) * by[i]
            out[j] += sa
        return
    quarter = n_rows // 4
    for i in range(quarter):
        a, b, c, d = _four(i, quarter)
        va, vb, vc, vd = by[a], by[b], by[c], by[d]
        a, b, c, d = _four(i * step, quarter * step)
        for j in range(_index(width)):
            m = centre[j]
            left = _less(cells[a + j], m) * va + _less(cells[b + j], m) * vb
            out[j] += left + _less(cells[c + j], m) * vc + _less(cells[d + j], m) * vd
    for i in range(4 * quarter, n_rows):
        for j in range(width):
            out[j] += _less(cells[i * step + j], centre[j]) * by[i]


@_summing
def add_gradient(
    cells: Array,
    step: int,
    by_column: bool,
    centre: Array,
    coef: Array,
    code: int,
    y: Array,
    weights: Array,
    eta: Array,
    out: Array,
) -> float:
    """The summed loss, with its gradient added to ``out``, from one read of the cells.

    ``eta`` comes with the rest of the predictor, and leaves with the weighted derivatives.
    ``weights`` is empty if all are 1.
    """
    # So few rows that the second product finds them in the cache.
    width = len(centre)
    size = max(min(200_000 // width, 2048), 256) if by_column else max(min(40_000 // width, 512), 8)
    values, total = np.empty(size), 0.0
    for start in range(0, len(y), size):
        tile, slopes = cells[start if by_column else start * step :], eta[start : start + size]
        add_products(tile, step, by_column, centre, coef, slopes)
        evaluate_loss(code, y[start : start + size], slopes, values)
        own = weights[start : start + size]
        for i in range(len(own)):
            values[i] *= own[i]
            slopes[i] *= own[i]
        part = 0.0
        for i in range(len(slopes)):
            part += values[i]
        total += part
        add_transposed_products(tile, step, by_column, centre, slopes, out)
    return total


@_summing
def add_moments(
    cells: Array, step: int, by_column: bool, centre: Array, by: Array, first: Array, second: Array
) -> None:
    """``first += (X - centre)' by``, and ``second`` likewise with the squares."""
    n_rows, width = len(by), len(centre)
    if by_column:
        quarter = n_rows // 4
        for j in range(width):
            a, b, c, d = _four(j * step, quarter)
            _, ib, ic, id_ = _four(0, quarter)
            m, total, squares = centre[j], 0.0, 0.0
            for i in range(_index(quarter)):
                xa, xb = _less(cells[a + i], m), _less(cells[b + i], m)
                xc, xd = _less(cells[c + i], m), _less(cells[d + i], m)
                wa, wb, wc, wd = xa * by[i], xb * by[ib + i], xc * by[ic + i], xd * by[id_ + i]
                total += wa + wb + wc + wd
                squares += wa * xa + wb * xb + wc * xc + wd * xd
            first[j] += total
            second[j] += squares
    else:
        quarter = n_rows // 4
        for i in range(quarter):
            a, b, c, d = _four(i, quarter)
            va, vb, vc, vd = by[a], by[b], by[c], by[d]
            a, b, c, d = _four(i * step, quarter * step)
            for j in range(_index(width)):
                m = centre[j]
                xa, xb = _less(cells[a + j], m), _less(cells[b + j], m)
                xc, xd = _less(cells[c + j], m), _less(cells[d + j], m)
                wa, wb, wc, wd = xa * va, xb * vb, xc * vc, xd * vd
                first[j] += wa + wb + wc + wd
                second[j] += wa * xa + wb * xb + wc * xc + wd * xd
    for i in range(4 * quarter, n_rows):
        for j in range(width):
            xa = _less(cells[j * step + i if by_column else i * step + j], centre[j])
            first[j] += xa * by[i]
            second[j] += xa * by[i] * xa


@_summing
def add_square_products(
    cells: Array, step: int, by_column: bool, centre: Array, coef: Array, out: Array
) -> None:
    """``out += (X - centre)**2 coef``."""
    n_rows, width = len(out), len(centre)
    quarter = n_rows // 4
    if by_column:
        for j in range(width):
            a, b, c, d = _four(j * step, quarter)
            _, ib, ic, id_ = _four(0, quarter)
            m, v = centre[j], coef[j]
            for i in range(_index(quarter)):
                out[i] += _less(cells[a + i], m) ** 2 * v
                out[ib + i] += _less(cells[b + i], m) ** 2 * v
                out[ic + i] += _less(cells[c + i], m) ** 2 * v
                out[id_ + i] += _less(cells[d + i], m) ** 2 * v
    else:
        for i in range(quarter):
            a, b, c, d = _four(i * step, quarter * step)
            sa = sb = sc = sd = 0.0
            for j in range(_index(width)):
                sa += _less(cells[a + j], centre[j]) ** 2 * coef[j]
                sb += _less(cells[b + j], centre[j]) ** 2 * coef[j]
                sc += _less(cells[c + j], centre[j]) ** 2 * coef[j]
                sd += _less(cells[d + j], centre[j]) ** 2 * coef[j]
            a, b, c, d = _four(i, quarter)
            out[a], out[b], out[c], out[d] = out[a] + sa, out[b] + sb, out[c] + sc, out[d] + sd
    for i in range(4 * quarter, n_rows):
        for j in range(width):
            cell = cells[j * step + i if by_column else i * step + j]
            out[i] += _less(cell, centre[j]) ** 2 * coef[j]


def _emit_patch(context: Any, code: Any, signature: Any, arguments: Any) -> None:
    """Machine code for ``out[r, c] += sum(left[i, r] * right[i, c] for i in range(n_rows))``.

    The arguments are the addresses of three matrices whose rows are ``stride`` cells apart. The
    sums of one patch stay in vector registers, which no loop that Numba compiles would achieve.
    """
    left, right, out, stride, n_rows = arguments
    whole, real = stride.type, ir.DoubleType()
    vector, lanes = (
        ir.VectorType(real, _PATCH_COLUMNS),
        ir.VectorType(ir.IntType(32), _PATCH_COLUMNS),
    )

    def pointer(kind: Any, matrix: Any, row: Any, column: int = 0) -> Any:
        cell = code.add(code.mul(row, stride), whole(column))
        return code.inttoptr(code.add(matrix, code.mul(cell, whole(8))), kind.as_pointer())

    before, loop, after = code.block, code.append_basic_block(), code.append_basic_block()
    code.branch(loop)
    code.position_at_end(loop)
    row, totals = code.phi(whole), [code.phi(vector) for _ in range(_PATCH_ROWS)]
    across, updated = code.load(pointer(vector, right, row), align=8), []
    for r, total in enumerate(totals):
        factor = code.insert_element(vector(None), code.load(pointer(real, left, row, r)), whole(0))
        factors = code.shuffle_vector(factor, factor, lanes(None))
        product = code.fmul(factors, across, flags=["contract"])
        updated.append(code.fadd(total, product, flags=["contract"]))
        total.add_incoming(vector(None), before)
        total.add_incoming(updated[r], loop)
    following = code.add(row, whole(1))
    row.add_incoming(whole(0), before)
    row.add_incoming(following, loop)
    code.cbranch(code.icmp_signed("<", following, n_rows), loop, after)
    code.position_at_end(after)
    for r, total in enumerate(updated):
        target = pointer(vector, out, whole(r))
        code.store(code.fadd(code.load(target, align=8), total), target, align=8)


def _type_patch(context: Any, left: Any, right: Any, out: Any, stride: Any, n_rows: Any) -> Any:
    return numba.void(*[numba.int64] * 5), _emit_patch


_add_patch: Any = intrinsic(_type_patch)


@_in_order
def _aligned_zeros(n_rows: int, stride: int) -> Array:
    """A matrix that starts on a cache line."""
    buffer = np.zeros(n_rows * stride + 8)
    skip = -np.int64(buffer.ctypes.data // 8) % 8
    return buffer[skip : skip + n_rows * stride].reshape(n_rows, stride)


@_in_order
def _load_tile(
    cells: Array, step: int, by_column: bool, centre: Array, n_rows: int, tile: Array
) -> None:
    """``tile = X - centre``, in its first columns."""
    if by_column:
        for j in range(_index(len(centre))):
            for i in range(_index(n_rows)):
                tile[i, j] = _less(cells[j * _index(step) + i], centre[j])
    else:
        for i in range(_index(n_rows)):
            for j in range(_index(len(centre))):
                tile[i, j] = _less(cells[i * _index(step) + j], centre[j])


@_in_order
def _add_tile_gram(tile: Array, by: Array, width: int, weighted: Array, out: Array) -> None:
    """The lower triangle."""
    for i in range(len(by)):
        weight = by[i]
        for j in range(tile.shape[1] - 8):
            weighted[i, j] = tile[i, j] * weight
    for k in range(0, width, _PATCH_COLUMNS):
        for j in range(k, width, _PATCH_ROWS):
            left, right = weighted[0, j:].ctypes.data, tile[0, k:].ctypes.data
            _add_patch(left, right, out[j, k:].ctypes.data, tile.shape[1], len(by))


@_in_order
def grams(
    cells: Array, step: int, by_column: bool, centre: Array, weights: Array, residuals: Array
) -> tuple[Array, Array]:
    """``Z' diag(w) Z`` for each row w of ``weights``, and ``residuals Z``, from one read.

    Z is ``X - centre``, with a last column of ones.
    """
    (count, n_rows), width = weights.shape, len(centre) + 1
    # With room for patches that overhang, in an odd number of cache lines, which do not collide.
    stride = width + -width % 16 + 8
    tile, weighted = _aligned_zeros(_GRAM_ROWS, stride), _aligned_zeros(_GRAM_ROWS, stride)
    out = _aligned_zeros(count * stride, stride).reshape(count, stride, stride)
    products = _aligned_zeros(len(residuals), stride)
    tile[:, width - 1] = 1.0
    for start in range(0, n_rows, _GRAM_ROWS):
        size = min(_GRAM_ROWS, n_rows - start)
        _load_tile(
            cells[start if by_column else start * step :], step, by_column, centre, size, tile
        )
        for k in range(count):
            _add_tile_gram(tile, weights[k, start : start + size], width, weighted, out[k])
        for k in range(len(residuals)):
            for i in range(size):
                residual = residuals[k, start + i]
                for j in range(stride - 8):
                    products[k, j] += tile[i, j] * residual
    for k in range(count):
        for i in range(width):
            for j in range(i):
                out[k, j, i] = out[k, i, j]
    return out[:, :width, :width], products[:, :width]
