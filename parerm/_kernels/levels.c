/* Loops over the levels of absorbed factors. parerm/_absorb/level_loops.py checks shapes and types,
 * and has the same in NumPy. Arrays are contiguous, and an empty one stands for none. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* Arrays may arrive on a worker unaligned. */
typedef double real __attribute__((aligned(1), may_alias));
typedef int32_t code __attribute__((aligned(1), may_alias));
typedef int64_t place __attribute__((aligned(1), may_alias));
/* Systems are solved for four right-hand sides at once. */
typedef double four __attribute__((vector_size(32), aligned(1), may_alias));

enum { MOST_ARRAYS = 8, MOST_SIZES = 4 };
/* A table of millions of levels is far larger than the cache, so its rows are asked for early. */
enum { AHEAD = 24, CACHED_BYTES = 1 << 20 };

struct call {
    void *array[MOST_ARRAYS];
    size_t bytes[MOST_ARRAYS], size[MOST_SIZES];
};

/* A constant width lets the compiler unroll the inner loops. */
#define BY_WIDTH(width, loop, ...)                                                                 \
    switch (width) {                                                                               \
    case 1: loop(1, __VA_ARGS__); break;                                                           \
    case 2: loop(2, __VA_ARGS__); break;                                                           \
    case 3: loop(3, __VA_ARGS__); break;                                                           \
    case 4: loop(4, __VA_ARGS__); break;                                                           \
    case 5: loop(5, __VA_ARGS__); break;                                                           \
    default: loop(width, __VA_ARGS__);                                                             \
    }

/* Rows, with a row of codes for each factor ------------------------------------------------- */

INLINE void add_levels_of(size_t k, const code *codes, size_t n_factors, size_t pitch, size_t n,
                          const real *table, int is_large, const real *rows, real *restrict out) {
    for (size_t first = 0; first < k; first += 4) {
        size_t count = k - first < 4 ? k - first : 4;
        for (size_t i = 0; i < n; i++) {
            double sum[4];
            for (size_t f = 0; is_large && i + AHEAD < n && f < n_factors; f++)
                __builtin_prefetch(table + k * codes[f * pitch + i + AHEAD] + first + count / 2);
            for (size_t c = 0; c < count; c++) sum[c] = rows[i * k + first + c];
            for (size_t f = 0; f < n_factors; f++) {
                const real *level = table + k * codes[f * pitch + i] + first;
                for (size_t c = 0; c < count; c++) sum[c] += level[c];
            }
            for (size_t c = 0; c < count; c++) out[(first + c) * n + i] = sum[c];
        }
    }
}

/* (codes, table, rows, out; n_factors, start, width) */
INLINE int64_t add_levels(const struct call *a) {
    size_t n_factors = a->size[0], k = a->size[2];
    BY_WIDTH(k, add_levels_of, (code *)a->array[0] + a->size[1], n_factors,
             a->bytes[0] / 4 / n_factors, a->bytes[2] / 8 / k, a->array[1],
             a->bytes[1] > 4 * CACHED_BYTES, a->array[2], a->array[3]);
    return 0;
}

INLINE void sum_levels_of(size_t k, const code *codes, size_t n_factors, size_t pitch, size_t n,
                          const real *restrict values, size_t down, size_t across,
                          real *restrict out, int is_large) {
    for (size_t i = 0; i < n; i++) {
        const real *row = values + i * down;
        size_t c = 0;
        for (size_t f = 0; is_large && i + AHEAD < n && f < n_factors; f++) {
            const real *later = out + k * codes[f * pitch + i + AHEAD];
            __builtin_prefetch(later, 1), __builtin_prefetch(later + k - 1, 1);
        }
        for (; c + 4 <= k; c += 4) {
            const real *v = row + c * across;
            four own = {v[0], v[across], v[2 * across], v[3 * across]};
            for (size_t f = 0; f < n_factors; f++)
                *(four *)(out + k * codes[f * pitch + i] + c) += own;
        }
        for (; c < k; c++) {
            double own = row[c * across];
            for (size_t f = 0; f < n_factors; f++) out[k * codes[f * pitch + i] + c] += own;
        }
    }
}

/* (codes, values, out; n_factors, start, width, whether the values of a row lie side by side) */
INLINE int64_t sum_levels(const struct call *a) {
    size_t n_factors = a->size[0], k = a->size[2], n = a->bytes[1] / 8 / k;
    BY_WIDTH(k, sum_levels_of, (code *)a->array[0] + a->size[1], n_factors,
             a->bytes[0] / 4 / n_factors, n, a->array[1], a->size[3] ? k : 1, a->size[3] ? 1 : n,
             a->array[2], a->bytes[2] > 4 * CACHED_BYTES);
    return 0;
}

/* Cells, grouped by their level of the first factor ------------------------------------------ */

/* (codes, numbers, order, cursors, others, places; n_factors, n_first): part of a counting sort */
INLINE int64_t place_cells(const struct call *a) {
    const code *codes = a->array[0], *numbers = a->array[1], *order = a->array[2];
    place *cursors = a->array[3], *places = a->array[5];
    code *others = a->array[4];
    size_t q = a->size[0] - 1, n = a->bytes[0] / 4 / a->size[0];
    for (size_t i = 0; i < n; i++) {
        if (i + 3 * AHEAD < n) {
            const code *later = codes + order[0] * n + i;
            __builtin_prefetch(numbers + later[3 * AHEAD]);
            __builtin_prefetch(cursors + numbers[later[2 * AHEAD]], 1);
            __builtin_prefetch(others + cursors[numbers[later[AHEAD]]] * q, 1);
        }
        int64_t at = cursors[numbers[codes[order[0] * n + i]]]++;
        if (a->bytes[5]) places[i] = at;
        for (size_t f = 0; f < q; f++)
            others[at * q + f] = numbers[codes[order[f + 1] * n + i]] - (int32_t)a->size[1];
    }
    return 0;
}

INLINE void eliminate_with(size_t q, const struct call *a, int has_rest, int has_out,
                           int is_stiff) {
    const place *starts = a->array[0];
    const code *others = a->array[1];
    const real *weights = a->bytes[2] ? a->array[2] : NULL, *inverse = a->array[3];
    const four *right = a->bytes[4] ? a->array[4] : NULL, *restrict rest = a->array[5];
    four *restrict out = a->array[6], *first = a->array[7];
    int64_t end = a->bytes[has_out ? 6 : 5] > CACHED_BYTES ? a->bytes[1] / 4 : 0;
    for (size_t j = a->size[1]; j < a->size[2]; j++) {
        four own = {0, 0, 0, 0};
        int64_t start = starts[j], stop = starts[j + 1];
        if (right) own = right[j];
        for (int64_t i = (start + AHEAD) * q; i < (stop + AHEAD) * (int64_t)q && i < end; i++) {
            if (has_rest) __builtin_prefetch(rest + others[i]);
            if (has_out) __builtin_prefetch(out + others[i], 1);
        }
        for (int64_t i = start; has_rest && i < stop; i++) {
            four sum = rest[others[i * q]];
            for (size_t f = 1; f < q; f++) sum += rest[others[i * q + f]];
            if (weights) sum *= weights[i];
            own -= sum;
        }
        own *= inverse[j];
        /* Rounding in `own` leaves heavy cells a net flow that would swamp the light ones. */
        four fix = {0, 0, 0, 0};
        if (is_stiff && right) fix = right[j];
        for (int64_t i = start; is_stiff && i < stop; i++) {
            four sum = own;
            for (size_t f = 0; f < q; f++) sum += rest[others[i * q + f]];
            fix -= sum * (weights ? weights[i] : 1.0);
        }
        if (is_stiff) fix *= inverse[j];
        if (!has_out) first[j] = own;
        for (int64_t i = start; has_out && i < stop; i++) {
            four sum = own;
            for (size_t f = 0; has_rest && f < q; f++) sum += rest[others[i * q + f]];
            if (is_stiff) sum += fix;
            if (weights) sum *= weights[i];
            for (size_t f = 0; f < q; f++) out[others[i * q + f]] += sum;
        }
    }
}

INLINE void eliminate_of(size_t q, const struct call *a) {
    if (!a->bytes[5]) eliminate_with(q, a, 0, 1, 0);
    else if (!a->bytes[6]) eliminate_with(q, a, 1, 0, 0);
    else eliminate_with(q, a, 1, 1, 0);
}

/* (starts, others, weights, inverse, right, rest, out, first; n_others, from, to)
 * Solve for the first factor's levels, given the rest. Either write them to first, or add the other
 * levels' rows of the whole product to out. */
INLINE int64_t eliminate(const struct call *a) {
    BY_WIDTH(a->size[0], eliminate_of, a);
    return 0;
}

/* The same with rest and out, for weights that lie many powers of ten apart. */
INLINE int64_t stiff_product(const struct call *a) {
    eliminate_with(a->size[0], a, 1, 1, 1);
    return 0;
}

INLINE int32_t root_of(code *parents, int32_t node) {
    while (parents[node] != node) node = parents[node] = parents[parents[node]];
    return node;
}

INLINE int join(code *parents, int32_t one, int32_t other) {
    one = root_of(parents, one), other = root_of(parents, other);
    if (one < other) parents[other] = one;
    else parents[one] = other;
    return one != other;
}

/* (starts, others, parents; n_others, column, other column + 1 or 0 for the first factor, levels)
 * Union-find. It gives the number of groups, and leaves each level's root as its parent. */
INLINE int64_t find_groups(const struct call *a) {
    const place *starts = a->array[0];
    const code *others = a->array[1];
    code *parents = a->array[2];
    size_t q = a->size[0], f = a->size[1], g = a->size[2];
    int64_t n_groups = a->size[3];
    for (size_t j = 0; j + 1 < a->bytes[0] / 8 && n_groups > 1; j++)
        for (int64_t i = starts[j]; i < starts[j + 1]; i++) {
            int32_t partner = others[g ? i * q + g - 1 : starts[j] * q + f];
            n_groups -= join(parents, others[i * q + f], partner);
        }
    for (size_t v = 0; v < a->bytes[2] / 4; v++) parents[v] = root_of(parents, v);
    return n_groups;
}

/* Approximate Cholesky factorisation of a graph Laplacian (Gao, Kyng and Spielman, 2023) ------ */

enum { MOST_TREES = 2 };

struct edge {
    double weight;
    int32_t far, next; /* it is listed at its end that is eliminated first */
};
struct neighbour {
    double weight, above; /* its own, and that of all later ones */
    int32_t node;
};
struct laplacian {
    struct edge *edges;
    int64_t n_edges, most_edges;
    int32_t *heads, *slots, unused;
    struct { int32_t near, edge; } *recent; /* finds most repeats of an edge */
    int recent_bits, n_neighbours;
    struct neighbour *star;
    uint64_t random;
};

INLINE void add_neighbour(struct laplacian *g, int32_t node, double weight) {
    if (g->slots[node] < 0)
        g->star[g->slots[node] = g->n_neighbours++] = (struct neighbour){0, 0, node};
    g->star[g->slots[node]].weight += weight;
}

INLINE int add_edge(struct laplacian *g, int32_t one, int32_t other, double weight) {
    int32_t near = one < other ? one : other, far = one ^ other ^ near;
    size_t slot = (size_t)near * 64 + ((uint32_t)far * 0x9E3779B1u >> 25);
    slot &= (1u << g->recent_bits) - 1;
    int32_t e = g->recent[slot].edge;
    /* An edge is reused only after its near end is gone, so this one is still what it was. */
    if (g->recent[slot].near == near && g->edges[e].far == far) {
        g->edges[e].weight += weight;
        return 1;
    }
    if (g->unused >= 0) e = g->unused, g->unused = g->edges[e].next;
    else if (g->n_edges < g->most_edges) e = g->n_edges++;
    else return 0;
    g->edges[e] = (struct edge){weight, far, g->heads[near]};
    g->recent[slot].near = near, g->recent[slot].edge = g->heads[near] = e;
    return 1;
}

static int lighter(const void *one, const void *other) {
    const struct neighbour *a = one, *b = other;
    return a->weight != b->weight ? (a->weight < b->weight ? -1 : 1) : a->node - b->node;
}

/* Elimination would join all neighbours to each other. Join them by the mean of some random
 * trees, whose expectation is the same. Gives their total weight, or -1 if there is no room. */
static double replace_star(struct laplacian *g, int n_trees) {
    struct neighbour *star = g->star;
    int n = g->n_neighbours;
    double total = 0;
    if (n > 32) qsort(star, n, sizeof *star, lighter);
    for (int i = 1; n <= 32 && i < n; i++) {
        struct neighbour moved = star[i];
        int j = i;
        for (; j && star[j - 1].weight > moved.weight; j--) star[j] = star[j - 1];
        star[j] = moved;
    }
    for (int i = n; i--;) {
        star[i].above = total;
        total += star[i].weight;
        g->slots[star[i].node] = -1;
    }
    for (int k = 0; total > 0 && k < n_trees * (n - 1); k++) {
        int i = n_trees > 1 ? k / n_trees : k;
        g->random = g->random * 6364136223846793005u + 1442695040888963407u;
        /* Each tree draws from its own share of the range, which lowers the variance. */
        double drawn = (k - i * n_trees + (g->random >> 11) * 0x1p-53) * star[i].above / n_trees;
        int j = i + 1;
        for (int count = n - j; count > 1; count -= count / 2)
            j += star[j + count / 2 - 1].above > drawn ? count / 2 : 0;
        double weight = star[i].weight * star[i].above / (total * n_trees);
        if (!add_edge(g, star[i].node, star[j].node, weight)) return -1;
    }
    return total;
}

static int64_t factorise_in(struct laplacian *g, const struct call *a, size_t n) {
    const place *starts = a->array[0];
    const code *others = a->array[1], *ranks = a->array[3];
    const real *weights = a->bytes[2] ? a->array[2] : NULL;
    place *column_starts = a->array[4];
    code *rows = a->array[5];
    real *shares = a->array[6], *pivots = a->array[7];
    size_t q = a->size[0], f = a->size[1], lowest = a->size[2], count = 0;
    for (size_t j = 0; j + 1 < a->bytes[0] / 8; j++) {
        g->n_neighbours = 0;
        for (int64_t i = starts[j]; i < starts[j + 1]; i++)
            add_neighbour(g, ranks[others[i * q + f] - lowest], weights ? weights[i] : 1.0);
        if (replace_star(g, 1) < 0) return -1;
    }
    for (size_t v = 0; v < n; v++) {
        g->n_neighbours = 0;
        for (int32_t e = g->heads[v], next; e >= 0; e = next) {
            add_neighbour(g, g->edges[e].far, g->edges[e].weight);
            next = g->edges[e].next, g->edges[e].next = g->unused, g->unused = e;
        }
        /* More trees give a closer but denser factor. That pays while it is small. */
        int is_small = count + g->n_edges < a->bytes[1] / 4 / q / 2;
        double total = pivots[v] = replace_star(g, is_small ? MOST_TREES : 1);
        if (total < 0 || count + g->n_neighbours > a->bytes[5] / 4) return -1;
        for (int i = 0; total > 0 && i < g->n_neighbours; i++)
            rows[count] = g->star[i].node, shares[count++] = g->star[i].weight / total;
        column_starts[v + 1] = count;
    }
    return count;
}

/* (starts, others, weights, ranks, column_starts, rows, shares, pivots; n_others, column, lowest)
 * Of one factor's block, once the first factor is eliminated. Gives its entries, or -1 if too many. */
INLINE int64_t factorise(const struct call *a) {
    size_t n = a->bytes[3] / 4;
    struct laplacian g = {.most_edges = a->bytes[5] / 4, .unused = -1, .random = 1};
    while (g.recent_bits < 24 && ((size_t)1 << g.recent_bits) < 64 * n) g.recent_bits++;
    g.edges = malloc(g.most_edges * sizeof *g.edges);
    g.heads = malloc(2 * n * sizeof *g.heads);
    g.recent = malloc(sizeof *g.recent << g.recent_bits);
    g.star = malloc(n * sizeof *g.star);
    int64_t count = -1;
    if (g.edges && g.heads && g.recent && g.star) {
        g.slots = g.heads + n;
        memset(g.heads, -1, 2 * n * sizeof *g.heads);
        memset(g.recent, -1, sizeof *g.recent << g.recent_bits);
        count = factorise_in(&g, a, n);
    }
    free(g.edges), free(g.heads), free(g.recent), free(g.star);
    return count;
}

/* (column_starts, rows, shares, inverse_pivots, values): forward and back, in place */
INLINE int64_t substitute(const struct call *a) {
    const place *starts = a->array[0];
    const code *rows = a->array[1];
    const real *shares = a->array[2], *inverse = a->array[3];
    four *values = a->array[4];
    size_t n = a->bytes[3] / 8;
    for (size_t v = 0; v < n; v++) {
        four own = values[v];
        for (int64_t e = starts[v]; e < starts[v + 1]; e++) values[rows[e]] += own * shares[e];
    }
    for (size_t v = n; v--;) {
        four own = values[v] * inverse[v];
        for (int64_t e = starts[v]; e < starts[v + 1]; e++) own += values[rows[e]] * shares[e];
        values[v] = own;
    }
    return 0;
}

/* Python's way in: some arrays, and then some sizes ------------------------------------------ */

static PyObject *run(int64_t (*loop)(const struct call *), int n_arrays, int n_sizes,
                     PyObject *given) {
    struct call call;
    Py_buffer views[MOST_ARRAYS];
    int n_held = 0;
    int64_t result = 0;
    if (PyTuple_Size(given) != n_arrays + n_sizes)
        return PyErr_Format(PyExc_TypeError, "expected %d arrays and %d sizes", n_arrays, n_sizes);
    for (int k = 0; k < n_sizes && !PyErr_Occurred(); k++)
        call.size[k] = PyLong_AsSize_t(PyTuple_GetItem(given, n_arrays + k));
    while (n_held < n_arrays && !PyErr_Occurred()) {
        PyObject *array = PyTuple_GetItem(given, n_held);
        if (PyObject_GetBuffer(array, &views[n_held], PyBUF_C_CONTIGUOUS)) break;
        call.array[n_held] = views[n_held].buf, call.bytes[n_held] = views[n_held].len;
        n_held++;
    }
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        result = loop(&call);
        Py_END_ALLOW_THREADS
    }
    while (n_held--) PyBuffer_Release(&views[n_held]);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(result);
}

#define LOOPS(X)                                                                                   \
    X(add_levels, 4, 3) X(sum_levels, 3, 4) X(place_cells, 6, 2) X(eliminate, 8, 3)                \
    X(find_groups, 3, 4) X(factorise, 8, 3) X(substitute, 5, 0) X(stiff_product, 8, 3)
#if defined(__x86_64__)
#define WIDE __attribute__((target("avx2")))
#define HAS_WIDE __builtin_cpu_supports("avx2")
#else
#define WIDE
#define HAS_WIDE 0
#endif
/* Each loop is compiled twice. Both do the same arithmetic, and give the same bits. */
#define WRAPPER(name, n_arrays, n_sizes)                                                           \
    static int64_t plain_##name(const struct call *a) { return name(a); }                          \
    WIDE static int64_t wide_##name(const struct call *a) { return name(a); }                      \
    static PyObject *py_##name(PyObject *module, PyObject *given) {                                \
        return run(HAS_WIDE ? wide_##name : plain_##name, n_arrays, n_sizes, given);               \
    }
#define ENTRY(name, n_arrays, n_sizes) {#name, py_##name, METH_VARARGS, NULL},

LOOPS(WRAPPER)
static PyMethodDef functions[] = {LOOPS(ENTRY){NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_levels", NULL, 0, functions};

PyMODINIT_FUNC PyInit__levels(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* The loops share no state, and run without the lock anyway. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
