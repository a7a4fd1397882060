/* The loops, written once for vectors of LANES doubles. loops.c includes this file for each
 * instruction set, with NAME() to keep the copies apart and TARGET to choose the instructions.
 *
 * A loop copies a few rows into a tile that stays in the cache: column by column, centred, and
 * as doubles. Arithmetic then runs down the tile's columns. in_place.h has shorter ways.
 */

#define V NAME(vector)
#define VF NAME(floats)
#define VI NAME(integers)
#define HELPER static inline TARGET __attribute__((always_inline))
#define AT(pointer) (*(V *)(pointer))

typedef double V __attribute__((vector_size(8 * LANES), aligned(1), may_alias));
typedef float VF __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int64_t VI __attribute__((vector_size(8 * LANES)));

HELPER V NAME(all)(double value) { return value - (V){0}; }

HELPER V NAME(choose)(VI mask, V yes, V no) { return (V)((mask & (VI)yes) | (~mask & (VI)no)); }

HELPER V NAME(abs)(V x) { return (V)((VI)x & INT64_MAX); }

HELPER double NAME(sum)(V values) {
    for (int half = LANES / 2; half; half /= 2)
        for (int k = 0; k < half; k++) values[k] += values[k + half];
    return values[0];
}

/* A polynomial with an even number of coefficients, the highest first. */
HELPER V NAME(series)(const double *coefficients, int count, V x) {
    V odd = NAME(all)(coefficients[0]), even = NAME(all)(coefficients[1]), square = x * x;
    for (int k = 2; k < count; k += 2) {
        odd = odd * square + coefficients[k];
        even = even * square + coefficients[k + 1];
    }
    return odd * x + even;
}

/* The C library's takes one number at a time, and five times as long. */
HELPER V NAME(exp)(V x) {
    const double rounder = 0x1.8p52 + 1023;
    V biased = x * 1.4426950408889634 + rounder, doublings = biased - rounder;
    V rest = x - doublings * LN2_HIGH - doublings * LN2_LOW;
    V power = NAME(series)(EXP_SERIES, 14, rest) * (V)((VI)biased << 52);
    power = NAME(choose)((VI)(x > 709.0), NAME(all)(INFINITY), power);
    return NAME(choose)((VI)(x < -708.0), (V){0}, power);
}

/* Each row's loss and its two derivatives. The arrays' length is a multiple of LANES. */
HELPER void NAME(evaluate)(int loss, size_t n, const double *y, const double *eta, double *values,
                           double *slopes, double *curvatures) {
    /* In a loop of its own, since the processor overlaps short chains better than long ones. */
    for (size_t i = 0; i < n && loss == BINOMIAL; i += LANES)
        AT(values + i) = NAME(exp)(-NAME(abs)(AT(eta + i)));
    for (size_t i = 0; i < n; i += LANES) {
        V x = AT(eta + i), target = AT(y + i), value, slope, curvature;
        if (loss == GAUSSIAN) {
            slope = x - target, value = 0.5 * slope * slope, curvature = NAME(all)(1);
        } else if (loss == BINOMIAL) {
            /* Working from the less likely class keeps the digits of tiny residuals. */
            VI is_likely = (VI)(x >= 0.0);
            V odds = AT(values + i);
            V miss = NAME(choose)(is_likely, NAME(all)(1), (V){0}) - target;
            V inverse = 1.0 / (1.0 + odds), chance = odds * inverse, ratio = odds / (2.0 + odds);
            value = ratio * NAME(series)(ATANH_SERIES, 18, ratio * ratio) + miss * x;
            slope = miss - NAME(choose)(is_likely, chance, -chance);
            curvature = chance * inverse;
        } else {
            curvature = NAME(exp)(x), value = curvature - target * x, slope = curvature - target;
        }
        AT(values + i) = value, AT(slopes + i) = slope;
        if (curvatures) AT(curvatures + i) = curvature;
    }
}

static TARGET void NAME(derivatives)(int loss, size_t n, const double *y, const double *eta,
                                     double *values, double *slopes, double *curvatures) {
    size_t whole = n - n % LANES, bytes = (n - whole) * sizeof(double);
    double last[5][LANES] = {{0}};
    NAME(evaluate)(loss, whole, y, eta, values, slopes, curvatures);
    memcpy(last[0], y + whole, bytes), memcpy(last[1], eta + whole, bytes);
    NAME(evaluate)(loss, LANES, last[0], last[1], last[2], last[3], last[4]);
    memcpy(values + whole, last[2], bytes), memcpy(slopes + whole, last[3], bytes);
    if (curvatures) memcpy(curvatures + whole, last[4], bytes);
}

#define SWAP_BLOCKS(rows, size)                                               \
    for (int k = 0; k < LANES; k++)                                           \
        if (!(k & size)) {                                                    \
            V upper = rows[k], lower = rows[k + size];                        \
            rows[k] = SHUFFLE(upper, lower, EACH_LANE(FIRSTS, size));         \
            rows[k + size] = SHUFFLE(upper, lower, EACH_LANE(SECONDS, size)); \
        }

HELPER void NAME(transpose_square)(V *rows) {
    SWAP_BLOCKS(rows, 1)
#if LANES > 2
    SWAP_BLOCKS(rows, 2)
#endif
#if LANES > 4
    SWAP_BLOCKS(rows, 4)
#endif
}

/* Copy the first `n` rows of `width` adjacent columns, by transposing squares in registers. */
HELPER void NAME(transpose)(const struct sweep *s, size_t start, size_t n, size_t width,
                            int is_single, int n_phases) {
    ptrdiff_t stride = s->row_stride;
    size_t pitch = s->pitch, next = 0;
    for (size_t i = 0; i < n; i += LANES) {
        for (; next * n < width * (i + LANES); next++) prefetch(s, start, next, 0, n_phases);
        for (size_t j = 0; j < width; j += LANES) {
            const char *cell = s->cells + (ptrdiff_t)(start + i) * stride + j * (is_single ? 4 : 8);
            V rows[LANES], centre = AT(s->centre + j);
            for (int k = 0; k < LANES; k++, cell += stride)
                rows[k] =
                    (is_single ? __builtin_convertvector(*(const VF *)cell, V) : AT(cell)) - centre;
            NAME(transpose_square)(rows);
            double *column = s->tile + j * pitch + i;
            for (int k = 0; k < LANES; k++) AT(column + k * pitch) = rows[k];
        }
    }
}

/* Fill the tile with the rows from `start`, and with zeros after the last row. */
static TARGET void NAME(load)(const struct sweep *s, size_t start, int n_phases) {
    size_t n = rows_from(s, start), whole = n - n % LANES, done = 0;
    ptrdiff_t stride = s->row_stride;
    if (n == s->tile_rows && s->column_stride == (s->is_single ? 4 : 8)) {
        done = s->width - s->width % LANES;
        if (s->is_single) NAME(transpose)(s, start, n, done, 1, n_phases);
        else NAME(transpose)(s, start, n, done, 0, n_phases);
    }
    for (size_t j = done; j < s->width; j++) {
        const char *cell = s->cells + (ptrdiff_t)j * s->column_stride + (ptrdiff_t)start * stride;
        double *column = s->tile + j * s->pitch, centre = s->centre[j];
        size_t i = 0;
        prefetch(s, start, j, 0, n_phases);
        if (!s->is_single && stride == 8) {
            for (; i < whole; i += LANES) AT(column + i) = AT(cell + 8 * i) - centre;
        } else if (s->is_single && stride == 4) {
            for (; i < whole; i += LANES)
                AT(column + i) = __builtin_convertvector(*(const VF *)(cell + 4 * i), V) - centre;
        } else if (s->is_single) {
            for (const char *c = cell; i < whole; i += LANES, c += LANES * stride)
                AT(column + i) =
                    __builtin_convertvector((VF)GATHER(any_float, c, stride), V) - centre;
        } else {
            for (const char *c = cell; i < whole; i += LANES, c += LANES * stride)
                AT(column + i) = (V)GATHER(any_double, c, stride) - centre;
        }
        for (; i < n; i++) {
            const char *c = cell + (ptrdiff_t)i * stride;
            column[i] = (s->is_single ? *(const any_float *)c : *(const any_double *)c) - centre;
        }
        for (; i < s->tile_rows; i++) column[i] = 0;
    }
}

/* eta += tile coef, or the same with the cells squared. */
HELPER void NAME(multiply)(const struct sweep *s, size_t start, const double *coef, int squared,
                           double *eta, int n_phases) {
    for (size_t i = 0; i < s->tile_rows; i += 4 * LANES) {
        V sums[4];
        for (int k = 0; k < 4; k++) sums[k] = AT(eta + i + k * LANES);
        for (size_t j = 0; j < s->width; j++) {
            if (!i && n_phases) prefetch(s, start, j, 1, n_phases);
            for (int k = 0; k < 4; k++) {
                V cell = AT(s->tile + j * s->pitch + i + k * LANES);
                if (squared) cell *= cell;
                sums[k] += cell * coef[j];
            }
        }
        for (int k = 0; k < 4; k++) AT(eta + i + k * LANES) = sums[k];
    }
}

/* sums += tile' by, lane by lane; `squares` likewise with the cells squared. */
HELPER void NAME(project)(const struct sweep *s, size_t start, size_t width, const double *by,
                          double *sums, double *squares, int phase, int n_phases) {
    for (size_t j = 0; j < width; j++) {
        const double *column = s->tile + j * s->pitch;
        V first[4] = {{0}}, second[4] = {{0}};
        if (n_phases) prefetch(s, start, j, phase, n_phases);
        for (size_t i = 0; i < s->tile_rows; i += 4 * LANES)
            for (int k = 0; k < 4; k++) {
                V cell = AT(column + i + k * LANES), product = cell * AT(by + i + k * LANES);
                first[k] += product;
                if (squares) second[k] += product * cell;
            }
        AT(sums + j * LANES) += (first[0] + first[1]) + (first[2] + first[3]);
        if (squares) AT(squares + j * LANES) += (second[0] + second[1]) + (second[2] + second[3]);
    }
}

HELPER void NAME(add_lanes)(const double *sums, size_t count, double *out) {
    for (size_t j = 0; j < count; j++) out[j] += NAME(sum)(AT(sums + j * LANES));
}

#include "in_place.h"

static TARGET void NAME(products)(const struct sweep *s, const double *coef, int squared,
                                  double *out) {
    for (size_t start = 0; start < s->n_rows; start += s->tile_rows) {
        double *eta = fetch(s, start, out, 0);
        if (squared) NAME(times)(s, start, coef, 1, 1, eta);
        else NAME(times)(s, start, coef, 0, 1, eta);
        memcpy(out + start, eta, rows_from(s, start) * sizeof(double));
    }
}

#include "factors.h"

/* `probes` has 9 numbers for each column, and 9 more for a column of ones. The first product is
 * added to `eta`, and the sum of the squares of the other eight goes to `norms`. */
HELPER void NAME(probe_tile)(const struct sweep *s, const double *probes, const struct factors *f,
                             int32_t (*codes)[MOST_GRAM_ROWS], double *eta, double *norms) {
    for (size_t i = 0; i < s->tile_rows; i += LANES) {
        V sums[9], squares = {0};
        for (int k = 0; k < 9; k++) sums[k] = NAME(all)(probes[9 * s->width + k]);
        for (size_t j = 0; j < s->width; j++)
            for (int k = 0; k < 9; k++)
                sums[k] += AT(s->tile + j * s->pitch + i) * probes[9 * j + k];
        if (f && f->count) NAME(probe_levels)(f, codes, i, sums + 1);
        for (int k = 1; k < 9; k++) squares += sums[k] * sums[k];
        AT(eta + i) += sums[0], AT(norms + i) = squares;
    }
}

static TARGET void NAME(probe)(const struct sweep *s, const double *probes, double *eta,
                               double *norms) {
    for (size_t start = 0; start < s->n_rows; start += s->tile_rows) {
        double *first = fetch(s, start, eta, 0), *others = first + s->pitch;
        NAME(load)(s, start, 1);
        NAME(probe_tile)(s, probes, NULL, NULL, first, others);
        memcpy(eta + start, first, rows_from(s, start) * sizeof(double));
        memcpy(norms + start, others, rows_from(s, start) * sizeof(double));
    }
}

static TARGET void NAME(moments)(const struct sweep *s, const double *by, double *first,
                                 double *second) {
    for (size_t start = 0; start < s->n_rows; start += s->tile_rows)
        NAME(transposed_times)(s, start, fetch(s, start, by, 0), 1);
    NAME(finish)(s, 0, first);
    if (second) NAME(finish)(s, 1, second);
}

/* The summed loss, with its gradient added to `out`. `eta` comes with the rest of the predictor,
 * and leaves with the weighted derivatives. */
static TARGET double NAME(gradient)(const struct sweep *s, const double *coef, int loss,
                                    const double *y, const double *weights, double *eta,
                                    double *out) {
    V total = {0};
    double *values = s->vectors + 2 * s->pitch;
    for (size_t start = 0; start < s->n_rows; start += s->tile_rows) {
        size_t n = rows_from(s, start);
        double *slopes = fetch(s, start, eta, 0);
        NAME(times)(s, start, coef, 0, 0, slopes);
        NAME(evaluate)(loss, s->tile_rows, fetch(s, start, y, 1), slopes, values, slopes, NULL);
        for (size_t i = n; i < s->tile_rows; i++) values[i] = slopes[i] = 0;
        if (weights) {
            const double *own = fetch(s, start, weights, 1);
            for (size_t i = 0; i < s->tile_rows; i += LANES)
                AT(values + i) *= AT(own + i), AT(slopes + i) *= AT(own + i);
        }
        V part = {0};
        for (size_t i = 0; i < s->tile_rows; i += LANES) part += AT(values + i);
        total += part;
        NAME(transposed_times)(s, start, slopes, 0);
        memcpy(eta + start, slopes, n * sizeof(double));
    }
    NAME(finish)(s, 0, out);
    return NAME(sum)(total);
}

#define T double
#define OWN(name) NAME(name##_of_doubles)
#include "grams.h"
#define T float
#define OWN(name) NAME(name##_of_floats)
#include "grams.h"

/* Z' diag(w) Z for each row of `weights`, and Z' r for each row of `residuals`, where Z is the
 * matrix with a last column of ones. */
static TARGET void NAME(grams)(const struct sweep *s, size_t n_grams, const double *weights,
                               size_t n_residuals, const double *residuals, double *matrices,
                               double *products) {
    size_t size = s->width + 1;
    for (size_t i = 0; i < s->tile_rows; i++) s->tile[s->width * s->pitch + i] = 1;
    for (size_t start = 0; start < s->n_rows; start += s->tile_rows) {
        double *sums = s->sums;
        NAME(load)(s, start, 2);
        for (size_t k = 0; k < n_residuals; k++, sums += size * LANES)
            NAME(project)(s, start, size, fetch(s, start, residuals + k * s->n_rows, 0), sums, NULL,
                          0, 0);
        for (size_t k = 0; k < n_grams; k++)
            sums = NAME(add_gram_of_doubles)(s, start, s->tile,
                                             fetch(s, start, weights + k * s->n_rows, 0), sums, !k);
    }
    NAME(add_lanes)(s->sums, n_residuals * size, products);
    NAME(empty_patches_of_doubles)(size, n_grams, s->sums + n_residuals * size * LANES, matrices);
}

#include "expansion.h"
#include "targets.h"

static const struct loops NAME(loops) = {
    LANES,         NAME(derivatives), NAME(products), NAME(probe),
    NAME(moments), NAME(gradient),    NAME(grams),    NAME(expand),
    NAME(expand_targets),
};

#undef V
#undef VF
#undef VI
#undef HELPER
#undef AT
#undef NAME
#undef TARGET
#undef LANES
#undef GATHER
#undef EACH_LANE
#undef SWAP_BLOCKS
