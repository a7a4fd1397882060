/* What factors add to expansion.h. loops.h includes this file. A factor has a slot for each of its
 * codes, 0 included, and the slots of all factors follow each other. */

/* Copy the tile's codes, with 0 after the last row, and add their coefficients to `eta`. */
HELPER void NAME(load_codes)(const struct sweep *s, size_t start, const struct factors *f,
                             int32_t (*codes)[MOST_GRAM_ROWS], double *eta) {
    size_t n = rows_from(s, start);
    for (size_t a = 0, first = 0; a < f->count; first += f->n_slots[a++]) {
        memcpy(codes[a], f->codes + a * s->n_rows + start, n * sizeof(int32_t));
        memset(codes[a] + n, 0, (s->tile_rows - n) * sizeof(int32_t));
        for (size_t i = 0; i < n; i++) eta[i] += f->coef[first + codes[a][i]];
    }
}

/* Add the levels' eight probes to those of LANES rows from `i`. */
HELPER void NAME(probe_levels)(const struct factors *f, int32_t (*codes)[MOST_GRAM_ROWS], size_t i,
                               V *sums) {
    for (int probe = 0; probe < 8; probe += LANES) {
        V rows[LANES] = {{0}};
        for (size_t a = 0, first = 0; a < f->count; first += f->n_slots[a++])
            for (int k = 0; k < LANES; k++)
                rows[k] += AT(f->probes + 8 * (first + codes[a][i + k]) + probe);
        NAME(transpose_square)(rows);
        for (int k = 0; k < LANES; k++) sums[probe + k] += rows[k];
    }
}

/* Add each row to its slots and its pairs of slots. `by` has four vectors, a pitch apart: two
 * residuals, and then the weights of two Gram matrices. */
static TARGET void NAME(add_by_level)(const struct sweep *s, const struct factors *f,
                                      int32_t (*codes)[MOST_GRAM_ROWS], const double *by) {
    typedef double pair __attribute__((vector_size(16), aligned(1), may_alias));
    size_t pitch = s->pitch, padded = (s->width + 8) / 8 * 8, slot_size = 2 * padded + 8;
    const double *weights = by + 2 * pitch;
    for (size_t i = 0; i < s->tile_rows; i += LANES)
        for (size_t j = 0; j <= s->width; j += LANES) {
            V rows[LANES];
            for (int k = 0; k < LANES; k++) rows[k] = AT(s->tile + (j + k) * pitch + i);
            NAME(transpose_square)(rows);
            for (int k = 0; k < LANES; k++) {
                V one = rows[k] * weights[i + k], other = rows[k] * weights[pitch + i + k];
                for (size_t a = 0, first = 0; a < f->count; first += f->n_slots[a++]) {
                    double *slot = f->sums + (first + codes[a][i + k]) * slot_size;
                    AT(slot + j) += one, AT(slot + padded + j) += other;
                    if (!j) *(pair *)(slot + 2 * padded) += (pair){by[i + k], by[pitch + i + k]};
                }
            }
        }
    pair *table = (pair *)f->pairs;
    for (size_t a = 0; a < f->count; a++)
        for (size_t b = a + 1; b < f->count; table += f->n_slots[a] * f->n_slots[b], b++)
            for (size_t i = 0, across = f->n_slots[b]; i < s->tile_rows; i++)
                table[codes[a][i] * across + codes[b][i]] += (pair){weights[i], weights[pitch + i]};
}
