/* A whole expansion from one look at each tile: the loss, the gradient, the Hessian, the meat, and
 * a sampler's terms. loops.h includes this file. It follows parerm/_shard/grams.py. */

/* The tile's part of a vector, or this value on every row if there is no vector. */
HELPER double *NAME(fetch_or)(const struct sweep *s, size_t start, const double *values,
                              double otherwise, int slot) {
    if (values) return fetch(s, start, values, slot);
    double *filled = s->vectors + slot * s->pitch;
    for (size_t i = 0; i < s->tile_rows; i += LANES) AT(filled + i) = NAME(all)(otherwise);
    return filled;
}

HELPER void NAME(to_floats)(size_t n, const double *doubles, float *floats) {
    for (size_t i = 0; i < n; i += LANES)
        *(VF *)(floats + i) = __builtin_convertvector(AT(doubles + i), VF);
}

/* `coef` is the probes if there is a sampler, and else a number for each column and the ones. */
static TARGET void NAME(expand)(const struct sweep *s, const double *coef, int loss,
                                const struct plan *plan, struct rows rows, struct factors factors,
                                double *totals, double *matrices, double *products) {
    size_t size = s->width + 1, pitch = s->pitch, length = s->tile_rows, n_tiles = 0;
    size_t n_grams = plan->has_hessian + plan->has_meat;
    double *values = s->vectors + 4 * pitch, *slopes = values + pitch,
           *meat_slopes = slopes + pitch;
    double *curvatures = meat_slopes + pitch, *squares = curvatures + pitch,
           *norms = squares + pitch;
    double *gram_weights = plan->has_hessian ? curvatures : squares;
    double *patches = s->sums + 2 * size * LANES, sums[N_TOTALS * LANES] = {0};
    float *floats = (float *)(s->tile + (s->width + 8) * pitch),
          *float_weights = (float *)(norms + pitch);
    int32_t codes[MOST_FACTORS][MOST_GRAM_ROWS];
    for (size_t i = 0; i < length; i++) s->tile[s->width * pitch + i] = 1;
    for (size_t start = 0; start < s->n_rows; start += length) {
        size_t n = rows_from(s, start);
        double *eta = NAME(fetch_or)(s, start, rows.offset, 0, 0), *y = fetch(s, start, rows.y, 1);
        double *weights = NAME(fetch_or)(s, start, rows.weights, 1, 2);
        double *repeats = rows.repeats ? fetch(s, start, rows.repeats, 3) : NULL;
        NAME(load)(s, start, 2);
        NAME(load_codes)(s, start, &factors, codes, eta);
        if (rows.terms) {
            NAME(probe_tile)(s, coef, &factors, codes, eta, norms);
        } else {
            NAME(multiply)(s, start, coef, 0, eta, 0);
            for (size_t i = 0; i < length; i += LANES) AT(eta + i) += coef[s->width];
        }
        NAME(evaluate)(loss, length, y, eta, values, slopes, curvatures);
        if (rows.terms) {
            for (size_t i = 0; i < n; i++) {
                double row_size =
                    fabs(slopes[i]) * plan->slope_factor + curvatures[i] + plan->least_size;
                rows.terms[start + i] = sqrt(norms[i]) * norms[i] * row_size * weights[i];
            }
            memcpy(rows.leverages + start, norms, n * sizeof(double));
            if (rows.gradients) memcpy(rows.gradients + start, slopes, n * sizeof(double));
        }
        for (size_t i = n; i < length; i++) {
            /* A row that is not flat, and has no say. */
            values[i] = slopes[i] = weights[i] = 0, curvatures[i] = y[i] = 0.5;
            if (repeats) repeats[i] = 1;
        }
        V part[N_TOTALS] = {{0}}, one = NAME(all)(1);
        for (size_t i = 0; i < length; i += LANES) {
            V share = AT(weights + i) * plan->weight_scale, slope = AT(slopes + i);
            V meat_share = share * share, curvature = AT(curvatures + i);
            if (repeats) meat_share = share * (share / AT(repeats + i));
            VI can_flatten =
                (VI)(AT(y + i) == 0.0) | (loss == BINOMIAL ? (VI)(AT(y + i) == 1.0) : (VI){0});
            VI is_flat = can_flatten & (VI)(NAME(abs)(slope) < plan->flat_below) &
                         (VI)(curvature < plan->flat_below);
            V flat = (V)(is_flat & (VI)one);
            part[LOSS] += share * AT(values + i), part[SIZE] += share * NAME(abs)(AT(values + i));
            part[SLOPE_SQUARE] += share * slope * slope, part[CURVATURE] += share * curvature;
            part[N_FLAT] += flat, part[MEAT_WEIGHT] += meat_share;
            /* Poisson's variance is its curvature, which may have underflowed. */
            if (loss == POISSON) part[PEARSON] += share * slope * (slope / (curvature + 1e-300));
            if (plan->counts_live_rows) curvature = one - flat;
            AT(curvatures + i) = share * curvature;
            AT(slopes + i) = share * slope, AT(meat_slopes + i) = meat_share * slope;
            AT(squares + i) = meat_share * slope * slope;
        }
        for (int k = 0; k < N_TOTALS; k++) AT(sums + k * LANES) += part[k];
        NAME(project)(s, start, size, slopes, s->sums, NULL, 0, 0);
        if (plan->has_meat)
            NAME(project)(s, start, size, meat_slopes, s->sums + size * LANES, NULL, 0, 0);
        if (factors.count) NAME(add_by_level)(s, &factors, codes, slopes);
        if (!plan->in_floats) {
            double *next = patches;
            for (size_t k = 0; k < n_grams; k++)
                next = NAME(add_gram_of_doubles)(s, start, s->tile, gram_weights + k * pitch, next,
                                                 !k);
            continue;
        }
        float *next = (float *)patches;
        for (size_t j = 0; j < size; j++)
            NAME(to_floats)(length, s->tile + j * pitch, floats + j * (length + 16));
        for (size_t k = 0; k < n_grams; k++) {
            double *own = gram_weights + k * pitch;
            /* Subnormal floats are slow. */
            for (size_t i = 0; i < length; i += LANES)
                AT(own + i) = NAME(choose)((VI)(AT(own + i) < 1e-30), (V){0}, AT(own + i));
            NAME(to_floats)(length, own, float_weights);
            next = NAME(add_gram_of_floats)(s, start, floats, float_weights, next, !k);
        }
        /* Few sums in floats, so that their rounding errors stay few. */
        if (++n_tiles % 16 == 0 || start + length >= s->n_rows)
            NAME(empty_patches_of_floats)(size, n_grams, (float *)patches, matrices);
    }
    if (!plan->in_floats) NAME(empty_patches_of_doubles)(size, n_grams, patches, matrices);
    NAME(add_lanes)(s->sums, 2 * size, products);
    NAME(add_lanes)(sums, N_TOTALS, totals);
}
