/* Gram matrices of a tile, written once for cells of type T. loops.h includes this file for doubles
 * and for floats, with OWN() to keep the copies apart. */

#define N (8 * LANES / sizeof(T))
#define W OWN(wide)
#define WIDE(pointer) (*(W *)(pointer))

typedef T W __attribute__((vector_size(8 * LANES), aligned(1), may_alias));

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
        for (size_t b = 0; b < a + 3; b += 4, sums += 12 * N) {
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
            for (int k = 0; k < 12; k++) WIDE(sums + k * N) += patch[k / 4][k % 4];
        }
    }
    return sums;
}

/* Add the patches to symmetric matrices, and clear them. */
static TARGET void OWN(empty_patches)(size_t size, size_t n_grams, T *sums, double *matrices) {
    for (size_t k = 0; k < n_grams; k++, matrices += size * size)
        for (size_t a = 0; a < size; a += 3)
            for (size_t b = 0; b < a + 3; b += 4)
                for (size_t cell = 0; cell < 12; cell++, sums += N) {
                    size_t row = a + cell / 4, column = b + cell % 4;
                    V lanes = {0};
                    for (size_t lane = 0; lane < N; lane++) lanes[lane % LANES] += sums[lane];
                    WIDE(sums) = (W){0};
                    if (row < size && column <= row)
                        matrices[column * size + row] = matrices[row * size + column] += NAME(sum)(lanes);
                }
}

#undef N
#undef W
#undef WIDE
#undef T
#undef OWN
