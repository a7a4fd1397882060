/* Products with cells that are read where they lie, with no tile: along wide rows, or down columns.
 * loops.h includes this file. */

enum { NAME(DOUBLES), NAME(FLOATS), NAME(STRIDED) };

HELPER int NAME(reads_in_place)(const struct sweep *s, size_t start) {
    return (!s->by_row || s->width >= LANES) && rows_from(s, start) == s->tile_rows;
}

/* The vector from the j-th cell of a row or column, whose cells are `stride` bytes apart. */
HELPER V NAME(cells)(const struct sweep *s, int kind, const char *line, ptrdiff_t stride,
                     size_t j) {
    if (kind == NAME(DOUBLES)) return AT(line + 8 * j);
    if (kind == NAME(FLOATS)) return __builtin_convertvector(*(const VF *)(line + 4 * j), V);
    line += (ptrdiff_t)j * stride;
    if (s->is_single) return __builtin_convertvector((VF)GATHER(any_float, line, stride), V);
    return (V)GATHER(any_double, line, stride);
}

#define BY_KIND(function, stride, ...)                                             \
    if (stride != (s->is_single ? 4 : 8)) function(s, NAME(STRIDED), __VA_ARGS__); \
    else if (s->is_single) function(s, NAME(FLOATS), __VA_ARGS__);                 \
    else function(s, NAME(DOUBLES), __VA_ARGS__)

/* A row's last vector overlaps the one before it. These are the lanes at column `j` or later. */
HELPER V NAME(new_lanes)(V values, size_t first, size_t j) {
    return (V)((VI)values & (VI)((VI){EACH_LANE(LANE, 0)} >= (int64_t)(j - first)));
}

/* Ask for the next vector of the tile after this one. Memory is fastest when read in order. */
HELPER void NAME(look_ahead)(int kind, uintptr_t *ahead) {
    __builtin_prefetch((const void *)*ahead, 0, 2);
    *ahead += LANES * (kind == NAME(FLOATS) ? 4 : 8);
}

HELPER uintptr_t NAME(address)(const struct sweep *s, size_t row) {
    return (uintptr_t)s->cells + row * s->row_stride;
}

/* If the product is not alone in its sweep, it asks for the first half of the next tile. */
HELPER void NAME(multiply_rows)(const struct sweep *s, int kind, size_t start, const double *coef,
                                int squared, int is_alone, double *eta) {
    uintptr_t ahead = NAME(address)(s, start + s->tile_rows);
    for (size_t i = 0; i < s->tile_rows; i += LANES) {
        const char *first = s->cells + (ptrdiff_t)(start + i) * s->row_stride;
        V sums[LANES] = {{0}};
        for (size_t j = 0; j < s->width; j += LANES) {
            size_t at = j + LANES > s->width ? s->width - LANES : j;
            V centre = AT(s->centre + at), by = NAME(new_lanes)(AT(coef + at), at, j);
            const char *row = first;
            for (int k = 0; k < LANES; k++, row += s->row_stride) {
                V cell = NAME(cells)(s, kind, row, s->column_stride, at) - centre;
                if (squared) cell *= cell;
                sums[k] += cell * by;
                if (is_alone || k % 2 == 0) NAME(look_ahead)(kind, &ahead);
            }
        }
        NAME(transpose_square)(sums);
        for (int half = LANES / 2; half; half /= 2)
            for (int k = 0; k < half; k++) sums[k] += sums[k + half];
        AT(eta + i) += sums[0];
    }
}

HELPER void NAME(project_rows)(const struct sweep *s, int kind, size_t start, const double *by,
                               int is_alone, double *sums, double *squares) {
    uintptr_t ahead = NAME(address)(s, start + s->tile_rows + (is_alone ? 0 : s->tile_rows / 2));
    for (size_t i = 0; i < s->tile_rows; i += LANES) {
        const char *first = s->cells + (ptrdiff_t)(start + i) * s->row_stride;
        for (size_t j = 0; j < s->width; j += LANES) {
            size_t at = j + LANES > s->width ? s->width - LANES : j;
            V centre = AT(s->centre + at), firsts[2] = {{0}}, seconds[2] = {{0}};
            const char *row = first;
            for (int k = 0; k < LANES; k++, row += s->row_stride) {
                V cell = NAME(cells)(s, kind, row, s->column_stride, at) - centre,
                  product = cell * by[i + k];
                firsts[k % 2] += product;
                if (squares) seconds[k % 2] += product * cell;
                if (is_alone || k % 2 == 0) NAME(look_ahead)(kind, &ahead);
            }
            AT(sums + j) += firsts[0] + firsts[1];
            if (squares) AT(squares + j) += seconds[0] + seconds[1];
        }
    }
}

HELPER const char *NAME(column)(const struct sweep *s, size_t start, size_t j) {
    return s->cells + (ptrdiff_t)start * s->row_stride + (ptrdiff_t)j * s->column_stride;
}

/* Four columns at a time. Where there are fewer, the last is repeated and counts for nothing. */
HELPER void NAME(multiply_columns)(const struct sweep *s, int kind, size_t start,
                                   const double *coef, int squared, double *eta) {
    for (size_t j = 0; j < s->width; j += 4) {
        const char *columns[4];
        double centres[4], by[4];
        for (size_t k = 0; k < 4; k++) {
            size_t at = j + k < s->width ? j + k : s->width - 1;
            columns[k] = NAME(column)(s, start, at), centres[k] = s->centre[at];
            by[k] = at == j + k ? coef[at] : 0;
        }
        for (size_t i = 0, n = s->tile_rows; i < n; i += LANES) {
            V sum = AT(eta + i);
            for (int k = 0; k < 4; k++) {
                V cell = NAME(cells)(s, kind, columns[k], s->row_stride, i) - centres[k];
                if (squared) cell *= cell;
                sum += cell * by[k];
            }
            AT(eta + i) = sum;
        }
    }
}

HELPER void NAME(project_columns)(const struct sweep *s, int kind, size_t start, const double *by,
                                  int is_alone, double *sums, double *squares) {
    for (size_t j = 0; j < s->width; j++) {
        const char *column = NAME(column)(s, start, j);
        uintptr_t ahead = (uintptr_t)column +
                          (is_alone ? s->column_stride : (ptrdiff_t)s->tile_rows * s->row_stride);
        V first[4] = {{0}}, second[4] = {{0}}, centre = NAME(all)(s->centre[j]);
        for (size_t i = 0, n = s->tile_rows; i < n; i += 4 * LANES)
            for (int k = 0; k < 4; k++) {
                V cell = NAME(cells)(s, kind, column, s->row_stride, i + k * LANES) - centre;
                V product = cell * AT(by + i + k * LANES);
                first[k] += product;
                if (squares) second[k] += product * cell;
                NAME(look_ahead)(kind, &ahead);
            }
        AT(sums + j * LANES) += (first[0] + first[1]) + (first[2] + first[3]);
        if (squares) AT(squares + j * LANES) += (second[0] + second[1]) + (second[2] + second[3]);
    }
}

/* eta += X coef on a tile's rows, or the same with the cells squared. */
HELPER void NAME(times)(const struct sweep *s, size_t start, const double *coef, int squared,
                        int is_alone, double *eta) {
    if (!NAME(reads_in_place)(s, start)) {
        NAME(load)(s, start, 3 - is_alone);
        NAME(multiply)(s, start, coef, squared, eta, 3 - is_alone);
    } else if (s->by_row) {
        BY_KIND(NAME(multiply_rows), s->column_stride, start, coef, squared, is_alone, eta);
    } else {
        BY_KIND(NAME(multiply_columns), s->row_stride, start, coef, squared, eta);
    }
}

/* Add X' by to the sweep's sums. Alone in its sweep, it does the same with the cells squared. */
HELPER void NAME(transposed_times)(const struct sweep *s, size_t start, const double *by,
                                   int is_alone) {
    double *squares = is_alone ? s->sums + s->width * LANES : NULL;
    if (!NAME(reads_in_place)(s, start)) {
        if (is_alone) NAME(load)(s, start, 2);
        NAME(project)(s, start, s->width, by, s->sums, squares, 2 - is_alone, 3 - is_alone);
    } else if (s->by_row) {
        squares = is_alone ? s->row_sums + s->width + LANES : NULL;
        BY_KIND(NAME(project_rows), s->column_stride, start, by, is_alone, s->row_sums, squares);
    } else {
        BY_KIND(NAME(project_columns), s->row_stride, start, by, is_alone, s->sums, squares);
    }
}

/* Add up what `transposed_times` has kept: the plain sums, or those of the squares. */
HELPER void NAME(finish)(const struct sweep *s, int of_squares, double *out) {
    const double *sums = s->row_sums + of_squares * (s->width + LANES);
    size_t whole = s->width - s->width % LANES;
    NAME(add_lanes)(s->sums + of_squares * s->width * LANES, s->width, out);
    for (size_t j = 0; j < s->width; j++)
        out[j] += sums[j < whole ? j : j + whole + LANES - s->width];
}
