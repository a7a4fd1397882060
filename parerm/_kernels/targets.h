/* The expansions of several targets of the same rows, which are sorted by the cell of their factors.
 * A tile is loaded once, and the products of its columns are formed once, for all targets. loops.h
 * includes this file. It follows parerm/_shard/joint_read.py. */

/* Add the products of three vectors with each of `count` others, in patches of 3 x 4 sums. */
HELPER double *NAME(add_patches)(size_t n, const double *left, size_t left_pitch,
                                 const double *right, size_t count, double *sums) {
    for (size_t b = 0; b < count; b += 4, right += 4 * TARGET_PITCH, sums += 12 * LANES) {
        V patch[3][4];
        for (int r = 0; r < 3; r++)
            for (int c = 0; c < 4; c++) patch[r][c] = AT(sums + (4 * r + c) * LANES);
        for (size_t i = 0; i < n; i += LANES) {
            V l0 = AT(left + i), l1 = AT(left + left_pitch + i), l2 = AT(left + 2 * left_pitch + i);
            for (int c = 0; c < 4; c++) {
                V cell = AT(right + c * TARGET_PITCH + i);
                IN_REGISTER(cell);
                patch[0][c] += l0 * cell, patch[1][c] += l1 * cell, patch[2][c] += l2 * cell;
            }
        }
        for (int r = 0; r < 3; r++)
            for (int c = 0; c < 4; c++) AT(sums + (4 * r + c) * LANES) = patch[r][c];
    }
    return sums;
}

/* Move the patches to a matrix with a row for each of the `count` vectors, and clear them. */
HELPER double *NAME(move_patches)(size_t width, size_t count, double *sums, double *matrix) {
    for (size_t a = 0; a < width; a += 3)
        for (size_t b = 0; b < count; b += 4)
            for (size_t k = 0; k < 12; k++, sums += LANES) {
                if (a + k / 4 < width && b + k % 4 < count)
                    matrix[(b + k % 4) * width + a + k / 4] = NAME(sum)(AT(sums));
                AT(sums) = (V){0};
            }
    return sums;
}

/* Draw the tile's rows for one target, as `Sampler.picks` does at the draw's own rate. */
HELPER void NAME(pick)(size_t n, size_t start, const struct targets *all, size_t t,
                       const double *lots, const double *chances) {
    int64_t *count = all->n_picked + t;
    for (size_t i = 0; i < n; i++)
        if (lots[i] < chances[i]) {
            if ((size_t)*count < all->capacity) {
                all->picked[t * all->capacity + *count] = start + i;
                all->chances[t * all->capacity + *count] = chances[i];
            }
            ++*count;
        }
}

static TARGET void NAME(expand_targets)(const struct sweep *whole, int loss,
                                        const struct targets *all) {
    size_t size = whole->width + 1, n_pairs = size * (size + 1) / 2, count = all->count;
    /* The meats' weights come first. Least squares has one Hessian for all. */
    size_t n_grams = count + (loss == GAUSSIAN ? 1 : count), pitch = TARGET_PITCH;
    double *eta = whole->sums, *values = eta + pitch, *slopes = values + pitch;
    double *curvatures = slopes + pitch, *norms = curvatures + pitch, *lengths = norms + pitch;
    double *left = lengths + pitch, *shares = left + 3 * pitch, *meat_shares = shares + pitch;
    double *chances = meat_shares + pitch, *is_row = chances + pitch, *residuals = is_row + pitch;
    double *weights = residuals + (2 * count + 3) * pitch, *totals = weights + (n_grams + 3) * pitch;
    double *patches = totals + count * N_TARGET_TOTALS * LANES;
    V one = NAME(all)(1);
    for (size_t i = 0; i < whole->tile_rows; i++) whole->tile[whole->width * whole->pitch + i] = 1;
    for (size_t cell = 0; cell < all->n_cells; cell++) {
        struct sweep run = *whole, *s = &run;
        size_t first = all->bounds[cell], most = whole->tile_rows;
        run.n_rows = all->bounds[cell + 1];
        /* Tiles of one size, so that the last is not mostly empty. */
        size_t n_tiles = (run.n_rows - first - 1) / (most < TARGET_ROWS ? most : TARGET_ROWS) + 1;
        size_t length = run.tile_rows = ((run.n_rows - first - 1) / n_tiles / 32 + 1) * 32;
        run.ahead_bytes = whole->ahead_bytes / most * length;
        for (size_t start = first; start < run.n_rows; start += length) {
            size_t n = rows_from(s, start);
            NAME(load)(s, start, 1);
            double *offset = NAME(fetch_or)(s, start, all->offset, 0, 0);
            double *own = NAME(fetch_or)(s, start, all->weights, 1, 2);
            for (size_t i = 0; i < length; i++) {
                is_row[i] = i < n, shares[i] = is_row[i] * own[i] * all->weight_scale;
                meat_shares[i] = shares[i] * shares[i];
            }
            for (size_t i = 0; i < n && all->repeats; i++)
                meat_shares[i] = shares[i] * (shares[i] / all->repeats[start + i]);
            if (loss == GAUSSIAN) memcpy(weights + count * pitch, shares, length * sizeof(double));
            for (size_t t = 0; t < count; t++) {
                const struct target_plan plan = all->plans[t];
                const double *probes = all->probes + (cell * count + t) * size * 10;
                const double *target = all->y + t * whole->n_rows;
                double *y = fetch(s, start, target, 1), *sums = totals + t * N_TARGET_TOTALS * LANES;
                for (size_t i = 0; i < length; i += 8) __builtin_prefetch(target + start + length + i);
                memcpy(eta, offset, length * sizeof(double));
                if (plan.has_own_probes) {
                    NAME(probe_tile)(s, probes, NULL, NULL, eta, norms);
                    for (size_t i = 0; i < length; i++) lengths[i] = sqrt(norms[i]) * norms[i] * own[i];
                } else {
                    const double *coef = probes + 9 * size;
                    NAME(multiply)(s, start, coef, 0, eta, 0);
                    for (size_t i = 0; i < length; i += LANES) AT(eta + i) += coef[s->width];
                }
                NAME(evaluate)(loss, length, y, eta, values, slopes, curvatures);
                if (all->gradients)
                    memcpy(all->gradients + t * whole->n_rows + start, slopes, n * sizeof(double));
                /* A row that is not flat, and has no say. */
                for (size_t i = n; i < length; i++)
                    values[i] = slopes[i] = norms[i] = lengths[i] = 0, curvatures[i] = y[i] = 0.5;
                V part[N_TARGET_TOTALS] = {{0}};
                for (size_t i = 0; i < length; i += LANES) {
                    V share = AT(shares + i), slope = AT(slopes + i), curvature = AT(curvatures + i);
                    V weighted = share * slope, by_meat = AT(meat_shares + i) * slope;
                    part[LOSS] += share * AT(values + i), part[SIZE] += share * NAME(abs)(AT(values + i));
                    part[SLOPE_SQUARE] += weighted * slope, part[CURVATURE] += share * curvature;
                    part[MEAT_WEIGHT] += AT(meat_shares + i);
                    if (loss == POISSON) part[PEARSON] += weighted * (slope / (curvature + 1e-300));
                    AT(residuals + 2 * t * pitch + i) = weighted;
                    AT(residuals + (2 * t + 1) * pitch + i) = by_meat;
                    AT(weights + t * pitch + i) = by_meat * slope;
                    if (loss != GAUSSIAN) AT(weights + (count + t) * pitch + i) = share * curvature;
                }
                V most_leverage = AT(sums + MOST_LEVERAGE * LANES);
                for (size_t i = 0; i < length; i += LANES) {
                    V slope = NAME(abs)(AT(slopes + i)), curvature = AT(curvatures + i);
                    VI is_flat = (VI)(slope < plan.flat_below) & (VI)(curvature < plan.flat_below);
                    is_flat &= (VI)(AT(y + i) == 0.0) | (loss == BINOMIAL ? (VI)(AT(y + i) == 1.0) : (VI){0});
                    part[N_FLAT] += (V)(is_flat & (VI)one);
                    V term = AT(lengths + i) * (slope * plan.slope_factor + curvature + plan.least_size);
                    V chance = term * plan.rate + plan.least_chance;
                    /* A term that is not finite gives a chance of 1. */
                    VI is_open = (VI)(chance < 1.0), is_most = (VI)(AT(norms + i) > most_leverage);
                    AT(chances + i) = chance = NAME(choose)(is_open, chance, one);
                    part[EXPECTED] += chance * AT(is_row + i);
                    most_leverage = NAME(choose)(is_open & is_most, AT(norms + i), most_leverage);
                }
                for (int k = 0; k < MOST_LEVERAGE; k++) AT(sums + k * LANES) += part[k];
                AT(sums + MOST_LEVERAGE * LANES) = most_leverage;
                NAME(pick)(n, start, all, t, all->lots + start, chances);
            }
            double *next = patches;
            for (size_t a = 0; a < size; a += 3)
                next = NAME(add_patches)(length, s->tile + a * s->pitch, s->pitch, residuals,
                                         2 * count, next);
            for (size_t j = 0, pair = 0; j < size; j++)
                for (size_t k = 0; k <= j; k++) {
                    const double *across = s->tile + j * s->pitch, *down = s->tile + k * s->pitch;
                    for (size_t i = 0; i < length; i += LANES)
                        AT(left + pair % 3 * pitch + i) = AT(across + i) * AT(down + i);
                    if (++pair % 3 == 0 || pair == n_pairs)
                        next = NAME(add_patches)(length, left, pitch, weights, n_grams, next);
                }
        }
        double *next = NAME(move_patches)(size, 2 * count, patches,
                                          all->products + cell * 2 * count * size);
        NAME(move_patches)(n_pairs, n_grams, next, all->grams + cell * n_grams * n_pairs);
    }
    for (size_t k = 0; k < count * N_TARGET_TOTALS; k++) {
        V lanes = AT(totals + k * LANES);
        all->totals[k] = k % N_TARGET_TOTALS == MOST_LEVERAGE ? 0 : NAME(sum)(lanes);
        for (int lane = 0; lane < LANES && k % N_TARGET_TOTALS == MOST_LEVERAGE; lane++)
            if (lanes[lane] > all->totals[k]) all->totals[k] = lanes[lane];
    }
}
