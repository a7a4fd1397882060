/* Gram matrices of a tile, written once for cells of type T. loops.h includes this file for doubles
 * and for floats, with OWN() to keep the copies apart. */

#define N (8 * LANES / sizeof(T))
#define W OWN(wide)
#define WIDE(pointer) (*(W *)(pointer))

typedef T W __attribute__((vector_size(8 * LANES), aligned(1), may_alias));

/* Halve the lanes of two vectors of sums, which then take turns in blocks of `size` x 8 bytes. */
#define FOLD(a, b, size)                                   \
    ((W)SHUFFLE((V)(a), (V)(b), EACH_LANE(FIRSTS, size)) + \
     (W)SHUFFLE((V)(a), (V)(b), EACH_LANE(SECONDS, size)))
/* The room that a patch's row of four sums takes, once folded. */
#define ROW (LANES > 2 ? N : 2 * N)

/* One Gram matrix's lower triangle, in patches of 3 x 4 sums that stay in registers. Returns the
 * end of the patches' lanes in `sums`. */
static TARGET T *OWN(add_gram)(const struct sweep *s, size_t start, const T *tile, const T *weights,
                               T *sums, int is_first) {
    size_t pitch = s->tile_rows + 64 / sizeof(T), n = s->tile_rows;
    T *left = (T *)(s->vectors + (N_VECTORS - 3) * s->pitch);
    for (size_t a = 0; a <= s->width; a += 3) {
        for (int r = 0; r < 3; r++) {
            if (is_first && a + r < s->width) prefetch(s, start, a + r, 1, 2);
            for (size_t i = 0; i < n; i += N)
                WIDE(left + r * pitch + i) = WIDE(tile + (a + r) * pitch + i) * WIDE(weights + i);
        }
        for (size_t b = 0; b < a + 3; b += 4, sums += 3 * ROW) {
            const T *right = tile + b * pitch;
            W patch[3][4] = {{{0}}};
            for (size_t i = 0; i < n; i += N) {
                W l0 = WIDE(left + i), l1 = WIDE(left + pitch + i), l2 = WIDE(left + 2 * pitch + i);
                for (int c = 0; c < 4; c++) {
                    W cell = WIDE(right + c * pitch + i);
                    IN_REGISTER(cell);
                    patch[0][c] += l0 * cell, patch[1][c] += l1 * cell, patch[2][c] += l2 * cell;
                }
            }
            for (int r = 0; r < 3; r++) {
                W first = FOLD(patch[r][0], patch[r][1], 1),
                  last = FOLD(patch[r][2], patch[r][3], 1);
#if LANES > 2
                WIDE(sums + r * ROW) += FOLD(first, last, 2);
#else
                WIDE(sums + r * ROW) += first, WIDE(sums + r * ROW + N) += last;
#endif
            }
        }
    }
    return sums;
}

/* Add the patches to symmetric matrices, and clear them. */
static TARGET void OWN(empty_patches)(size_t size, size_t n_grams, T *sums, double *matrices) {
    for (size_t k = 0; k < n_grams; k++, matrices += size * size)
        for (size_t a = 0; a < size; a += 3)
            for (size_t b = 0; b < a + 3; b += 4)
                for (size_t row = a; row < a + 3; row++, sums += ROW) {
                    double cells[4] = {0};
                    for (size_t k = 0; k < ROW; k++)
                        cells[k * sizeof(T) / 8 % 4] += sums[k], sums[k] = 0;
                    for (size_t column = b; column < b + 4 && column <= row && row < size; column++)
                        matrices[column * size + row] = matrices[row * size + column] +=
                            cells[column - b];
                }
}

#undef FOLD
#undef ROW
#undef N
#undef W
#undef WIDE
#undef T
#undef OWN
