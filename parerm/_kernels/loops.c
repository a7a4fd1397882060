/* Python's way into loops.h, and the choice of vector instructions when the module is imported.
 * The callers in parerm/_design and parerm/_shard check shapes and types. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { GAUSSIAN, BINOMIAL, POISSON };

/* A Dask array's chunks may be unaligned. */
typedef double any_double __attribute__((aligned(1), may_alias));
typedef float any_float __attribute__((aligned(1), may_alias));

/* The first has so few bits that its multiples are exact. */
static const double LN2_HIGH = 6.93147180369123816490e-01, LN2_LOW = 1.90821492927058770002e-10;
static const double EXP_SERIES[] = {
    1 / 6227020800., 1 / 479001600., 1 / 39916800., 1 / 3628800., 1 / 362880., 1 / 40320.,
    1 / 5040.,       1 / 720.,       1 / 120.,      1 / 24.,      1 / 6.,      1 / 2., 1, 1,
};
static const double ATANH_SERIES[] = {
    2 / 35., 2 / 33., 2 / 31., 2 / 29., 2 / 27., 2 / 25., 2 / 23., 2 / 21., 2 / 19.,
    2 / 17., 2 / 15., 2 / 13., 2 / 11., 2 / 9.,  2 / 7.,  2 / 5.,  2 / 3.,  2,
};

/* A matrix less its centre, and the memory in which to work on it. Strides are in bytes. */
struct sweep {
    const char *cells;
    ptrdiff_t row_stride, column_stride;
    size_t n_rows, width;
    int is_single;
    const double *centre;
    size_t tile_rows, pitch; /* the pitch is the distance between the tile's columns */
    int by_row;
    double *tile, *vectors, *row_sums, *sums;
    size_t ahead_step, ahead_bytes; /* the next tile's cells, in one share for each column */
};

/* What `expand` is to do. The order is that of `Plan` in parerm/_shard/grams.py. */
struct plan {
    double weight_scale, flat_below, has_hessian, counts_live_rows, has_meat, in_floats;
    double slope_factor, least_size; /* of a sampler's terms */
};

/* The rows' own numbers. All but `y` may be NULL. The last three are written, for a sampler. */
struct rows {
    const double *y, *weights, *repeats, *offset;
    double *terms, *leverages, *gradients;
};

/* In the order of `LevelSums.arguments` in parerm/_shard/grams.py. */
struct factors {
    size_t count;
    const int32_t *n_slots, *codes;
    const double *coef, *probes;
    double *sums, *pairs;
};

enum { MOST_FACTORS = 24, MOST_GRAM_ROWS = 384 };
enum { LOSS, SIZE, SLOPE_SQUARE, CURVATURE, N_FLAT, MEAT_WEIGHT, PEARSON, N_TOTALS };
enum { N_VECTORS = 14 };
enum { EXPECTED = N_TOTALS, MOST_LEVERAGE, N_TARGET_TOTALS };
/* All targets' weights for a tile of this many rows stay in the first cache. */
enum { TARGET_ROWS = 96, TARGET_PITCH = TARGET_ROWS + 8 };

struct target_plan {
    double flat_below, slope_factor, least_size, rate, least_chance, has_own_probes;
};

/* What `expand_targets` reads and then what it writes, as in parerm/_shard/joint_read.py. */
struct targets {
    size_t count, n_cells, capacity; /* the last is of each target's picked rows */
    const double *probes;
    const struct target_plan *plans;
    double weight_scale;
    const double *y, *weights, *repeats, *offset, *lots;
    const int64_t *bounds;
    double *gradients, *totals, *grams, *products;
    int64_t *n_picked, *picked;
    double *chances;
};

struct loops {
    int lanes;
    void (*derivatives)(int, size_t, const double *, const double *, double *, double *, double *);
    void (*products)(const struct sweep *, const double *, int, double *);
    void (*probe)(const struct sweep *, const double *, double *, double *);
    void (*moments)(const struct sweep *, const double *, double *, double *);
    double (*gradient)(const struct sweep *, const double *, int, const double *, const double *,
                       double *, double *);
    void (*grams)(const struct sweep *, size_t, const double *, size_t, const double *, double *,
                  double *);
    void (*expand)(const struct sweep *, const double *, int, const struct plan *, struct rows,
                   struct factors, double *, double *, double *);
    void (*expand_targets)(const struct sweep *, int, const struct targets *);
};

static inline size_t rows_from(const struct sweep *s, size_t start) {
    return s->n_rows - start < s->tile_rows ? s->n_rows - start : s->tile_rows;
}

/* A copy of the tile's part of a vector, padded with zeros. */
static inline double *fetch(const struct sweep *s, size_t start, const double *values, int slot) {
    size_t n = rows_from(s, start);
    double *copy = s->vectors + slot * s->pitch;
    memcpy(copy, values + start, n * sizeof(double));
    if (n < s->tile_rows) memset(copy + n, 0, (s->tile_rows - n) * sizeof(double));
    return copy;
}

/* Ask for a little of the next tile. Each phase of the work on this one asks for its share, so
 * that memory is busy all the time. */
static inline __attribute__((always_inline)) void prefetch(const struct sweep *s, size_t start,
                                                           size_t j, int phase, int n_phases) {
    uintptr_t first = (uintptr_t)s->cells + (start + s->tile_rows) * s->row_stride + j * s->ahead_step;
    for (size_t byte = 64 * phase; byte < s->ahead_bytes; byte += 64 * n_phases)
        __builtin_prefetch((const void *)(first + byte), 0, 2);
}

#define CELL(type, first, stride, k) *(const type *)((first) + (k) * (stride))
#define CELLS(t, f, s, k) CELL(t, f, s, k), CELL(t, f, s, k + 1)

#define LANE(lane, unused) lane
/* Of two vectors in blocks of `size` lanes: the first, or the second, of each pair of blocks. */
#define FIRSTS(lane, size) (lane & size ? LANES + lane - size : lane)
#define SECONDS(lane, size) (lane & size ? LANES + lane : lane + size)
#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (VI){__VA_ARGS__})
#endif

#if defined(__x86_64__)
/* Otherwise the compiler loads a vector again for each product that uses it. */
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif

#define NAME(name) name##_baseline
#define TARGET
#define LANES 2
#define EACH_LANE(f, x) f(0, x), f(1, x)
#define GATHER(t, f, s) {CELLS(t, f, s, 0)}
#include "loops.h"

#if defined(__x86_64__)
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 4
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#define GATHER(t, f, s) {CELLS(t, f, s, 0), CELLS(t, f, s, 2)}
#include "loops.h"

#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512vl,avx2,fma")))
#define LANES 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#define GATHER(t, f, s) {CELLS(t, f, s, 0), CELLS(t, f, s, 2), CELLS(t, f, s, 4), CELLS(t, f, s, 6)}
#include "loops.h"
#endif

static const struct loops *chosen = &loops_baseline;

/* Use the widest vectors that the processor has, up to this many lanes. */
static void choose_loops(long most_lanes) {
    chosen = &loops_baseline;
#if defined(__x86_64__)
    if (most_lanes >= 4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        chosen = &loops_avx2;
    if (most_lanes >= 8 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        chosen = &loops_avx512;
#endif
}

/* Set up a sweep with memory for `n_sums` vectors of sums. Returns what to free, or NULL. */
static void *begin(struct sweep *s, const Py_buffer *matrix, const double *centre, size_t n_sums,
                   int forms_grams) {
    *s = (struct sweep){matrix->buf,      matrix->strides[0],    matrix->strides[1], matrix->shape[0],
                        matrix->shape[1], matrix->itemsize == 4, centre};
    int by_row = s->by_row = labs(s->column_stride) < labs(s->row_stride);
    /* Rows come in order, so a tile may be small enough for the first cache. Columns must come in
     * long runs, and a Gram matrix's patches need many rows to pay for storing their sums. */
    size_t rows = (forms_grams ? 33000 : by_row ? 1600 : 64000) / (s->width + 1);
    size_t most = forms_grams ? MOST_GRAM_ROWS : by_row ? 256 : 2048;
    if (rows > most) rows = most;
    if (rows > s->n_rows) rows = s->n_rows;
    s->tile_rows = rows < 32 ? 32 : rows / 32 * 32;
    s->pitch = s->tile_rows + 8; /* so that the columns fall in different sets of the cache */
    s->ahead_bytes = s->tile_rows * matrix->itemsize;
    s->ahead_step = by_row ? s->ahead_bytes : (size_t)s->column_stride;
    /* After the tile come its copy in floats, and the vectors. */
    size_t tile = (s->width + 8) * s->pitch * (forms_grams ? 2 : 1), vectors = N_VECTORS * s->pitch;
    size_t row_sums = 2 * (s->width / 8 + 2) * 8;
    char *memory = calloc(tile + vectors + row_sums + (n_sums + 1) * 8, sizeof(double));
    s->tile = (double *)(((uintptr_t)memory + 63) / 64 * 64);
    s->vectors = s->tile + tile, s->row_sums = s->vectors + vectors, s->sums = s->row_sums + row_sums;
    return memory;
}

/* A call's arrays, each None or a buffer, and then one integer. Only the first may be strided. */
struct call {
    Py_buffer arrays[20];
    int n_arrays;
    long option;
};

static void release(struct call *call) {
    while (call->n_arrays--)
        if (call->arrays[call->n_arrays].obj) PyBuffer_Release(&call->arrays[call->n_arrays]);
}

static int unpack(struct call *call, PyObject *arguments, int n_arrays) {
    memset(call, 0, sizeof *call);
    if (PyTuple_Size(arguments) != n_arrays + 1) {
        PyErr_Format(PyExc_TypeError, "expected %d arrays and an integer", n_arrays);
        return 0;
    }
    call->option = PyLong_AsLong(PyTuple_GetItem(arguments, n_arrays));
    for (int k = 0; k < n_arrays && !PyErr_Occurred(); k++) {
        PyObject *item = PyTuple_GetItem(arguments, k);
        if (item != Py_None)
            PyObject_GetBuffer(item, &call->arrays[k], k ? PyBUF_C_CONTIGUOUS : PyBUF_STRIDES);
        call->n_arrays++;
    }
    if (PyErr_Occurred()) release(call);
    return !PyErr_Occurred();
}

#define ARRAY(k) ((double *)call.arrays[k].buf)
#define LENGTH(k) ((size_t)call.arrays[k].len / sizeof(double))

/* A function of a matrix, its centre and further arrays, which runs without the GIL. */
#define SWEEP(name, n_arrays, n_sums, forms_grams, statement)                     \
    static PyObject *name(PyObject *module, PyObject *arguments) {                \
        struct call call;                                                         \
        struct sweep s;                                                           \
        double result = 0;                                                        \
        if (!unpack(&call, arguments, n_arrays)) return NULL;                     \
        size_t size = call.arrays[0].shape[1] + 1;                                \
        void *memory = begin(&s, &call.arrays[0], ARRAY(1), n_sums, forms_grams); \
        if (memory) {                                                             \
            Py_BEGIN_ALLOW_THREADS statement;                                     \
            Py_END_ALLOW_THREADS                                                  \
        }                                                                         \
        release(&call), free(memory);                                             \
        return memory ? PyFloat_FromDouble(result) : PyErr_NoMemory();            \
    }

SWEEP(products, 4, size, 0, chosen->products(&s, ARRAY(2), call.option, ARRAY(3)))
SWEEP(probe, 5, size, 1, chosen->probe(&s, ARRAY(2), ARRAY(3), ARRAY(4)))
SWEEP(moments, 5, 2 * size, 0, chosen->moments(&s, ARRAY(2), ARRAY(3), ARRAY(4)))
SWEEP(gradient, 7, size, 0,
      result = chosen->gradient(&s, ARRAY(2), call.option, ARRAY(3), ARRAY(4), ARRAY(5), ARRAY(6)))
SWEEP(grams, 6, LENGTH(5) + call.option * (size + 9) * (size + 9) / 2, 1,
      chosen->grams(&s, call.option, ARRAY(2), LENGTH(5) / size, ARRAY(3), ARRAY(4), ARRAY(5)))
SWEEP(expand, 20, 2 * size + (size + 9) * (size + 9), 1,
      chosen->expand(&s, ARRAY(2), call.option, (struct plan *)ARRAY(3),
                     (struct rows){ARRAY(4), ARRAY(5), ARRAY(6), ARRAY(7), ARRAY(8), ARRAY(9), ARRAY(10)},
                     (struct factors){call.arrays[11].len / 4, call.arrays[11].buf, call.arrays[12].buf,
                                      ARRAY(13), ARRAY(14), ARRAY(15), ARRAY(16)},
                     ARRAY(17), ARRAY(18), ARRAY(19)))

/* The room for the vectors and the patches of `expand_targets`, in units of eight numbers. */
static size_t room_for_targets(size_t size, size_t count) {
    size_t n_patched = (size + 2 + size * (size + 1) / 2 + 2) * (2 * count + 3);
    return (4 * count + 19) * TARGET_PITCH / 8 + count * N_TARGET_TOTALS + n_patched;
}

SWEEP(expand_targets, 18, room_for_targets(size, LENGTH(15)), 1,
      chosen->expand_targets(
          &s, call.option,
          &(struct targets){LENGTH(15), LENGTH(10) - 1, LENGTH(16) / LENGTH(15), ARRAY(2),
                            (struct target_plan *)ARRAY(3), *ARRAY(4), ARRAY(5), ARRAY(6), ARRAY(7),
                            ARRAY(8), ARRAY(9), call.arrays[10].buf, ARRAY(11), ARRAY(12), ARRAY(13),
                            ARRAY(14), call.arrays[15].buf, call.arrays[16].buf, ARRAY(17)}))

#define ADD_RUN(type)                                            \
    for (size_t k = 0; k < run; k++, cell += s.column_stride) \
        own[k] += residual * (*(const type *)cell - centre[k])

/* Add each row, times its residual, to the table's row for its group. `places` has the table's
 * column for the constant, for each of the matrix's, and then for each slot of each factor. The
 * row's share goes to the last column. */
static void add_by_group(struct sweep s, const double *residuals, const int32_t *groups,
                         const double *shares, size_t share_step, struct factors f, const int64_t *places, double *table, size_t width) {
    enum { AHEAD = 8 };
    static const double HAS_TERM[] = {0, 1}; /* faster than a branch that goes either way */
    /* The number of columns from each one on whose places follow each other. */
    size_t *runs = (size_t *)s.sums;
    for (size_t j = s.width; j--;)
        runs[j] = j + 1 < s.width && places[j + 2] == places[j + 1] + 1 ? runs[j + 1] + 1 : 1;
    for (size_t i = 0; i < s.n_rows; i++) {
        /* Groups come in no order, so the processor cannot guess the next. */
        const double *later = table + groups[i + AHEAD < s.n_rows ? i + AHEAD : i] * width;
        for (size_t j = 0; j < width + 7 && j < 48; j += 8) __builtin_prefetch(later + j, 1);
        double *sums = table + groups[i] * width, residual = residuals[i];
        const char *cell = s.cells + (ptrdiff_t)i * s.row_stride;
        sums[places[0]] += residual, sums[width - 1] += shares[i * share_step];
        for (size_t j = 0, run; j < s.width; j += run) {
            double *restrict own = sums + places[j + 1];
            const double *centre = s.centre + j;
            run = runs[j];
            if (s.is_single) ADD_RUN(any_float);
            else ADD_RUN(any_double);
        }
        const int64_t *place = places + 1 + s.width;
        for (size_t a = 0; a < f.count; place += f.n_slots[a++]) {
            int32_t code = f.codes[a * s.n_rows + i];
            sums[place[code]] += residual * HAS_TERM[code > 0];
        }
    }
}

SWEEP(by_group, 9, size, 0,
      add_by_group(s, ARRAY(2), call.arrays[3].buf, ARRAY(4), LENGTH(4) > 1,
                   (struct factors){call.arrays[5].len / 4, call.arrays[5].buf, call.arrays[6].buf},
                   call.arrays[7].buf, ARRAY(8), call.option))

static PyObject *derivatives(PyObject *module, PyObject *arguments) {
    struct call call;
    if (!unpack(&call, arguments, 5)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    chosen->derivatives(call.option, LENGTH(1), ARRAY(0), ARRAY(1), ARRAY(2), ARRAY(3), ARRAY(4));
    Py_END_ALLOW_THREADS
    release(&call);
    Py_RETURN_NONE;
}

#define BY_CODE(type)                                                    \
    if (call.option)                                                     \
        for (size_t i = 0; i < n; i++) table[((type *)codes)[i]] += rows[i]; \
    else                                                                 \
        for (size_t i = 0; i < n; i++) rows[i] += table[((type *)codes)[i]]

/* Add each code's entry of the table to its row, or with the option each row to its entry. */
static PyObject *by_code(PyObject *module, PyObject *arguments) {
    struct call call;
    if (!unpack(&call, arguments, 3)) return NULL;
    const void *codes = call.arrays[0].buf;
    double *restrict table = ARRAY(1), *restrict rows = ARRAY(2);
    size_t n = LENGTH(2), bytes = call.arrays[0].itemsize;
    Py_BEGIN_ALLOW_THREADS
    if (bytes == 1) { BY_CODE(uint8_t); }
    else if (bytes == 2) { BY_CODE(uint16_t); }
    else if (bytes == 4) { BY_CODE(uint32_t); }
    else { BY_CODE(uint64_t); }
    Py_END_ALLOW_THREADS
    release(&call);
    Py_RETURN_NONE;
}

/* Code 0 has no term, and goes to a spare entry. */
#define BY_FACTOR(type)                                 \
    if (is_transposed)                                  \
        for (size_t i = 0; i < n; i++) {                \
            size_t code = ((const type *)codes)[i];     \
            *(code ? table + code : &spare) += rows[i]; \
        }                                               \
    else                                                \
        for (size_t i = 0; i < n; i++) {                \
            size_t code = ((const type *)codes)[i];     \
            rows[i] += *(code ? table + code : &spare); \
        }

/* As `by_code`, for several factors whose entries start at these places of one table. One factor
 * is finished before the next, so that its entries stay in the cache. */
static PyObject *by_factors(PyObject *module, PyObject *arguments) {
    enum { MOST_FUSED_FACTORS = 16 };
    struct call call;
    if (!unpack(&call, arguments, 3 + MOST_FUSED_FACTORS)) return NULL;
    const int64_t *firsts = call.arrays[0].buf;
    double *restrict rows = ARRAY(2), spare = 0;
    size_t n = LENGTH(2), is_transposed = call.option;
    Py_BEGIN_ALLOW_THREADS
    for (size_t a = 0; a < LENGTH(0); a++) {
        const void *codes = call.arrays[3 + a].buf;
        size_t bytes = call.arrays[3 + a].itemsize;
        double *table = ARRAY(1) + firsts[a] - 1;
        if (bytes == 1) { BY_FACTOR(uint8_t) }
        else if (bytes == 2) { BY_FACTOR(uint16_t) }
        else if (bytes == 4) { BY_FACTOR(uint32_t) }
        else { BY_FACTOR(uint64_t) }
    }
    Py_END_ALLOW_THREADS
    release(&call);
    Py_RETURN_NONE;
}

#define BY_ENTRY(type)                                                                  \
    for (size_t i = 0; i < n; i++) {                                                    \
        const type *cells = data;                                                       \
        double own = rows[i], other = 0;                                                \
        int32_t k = starts[i], stop = starts[i + 1];                                    \
        /* The scattered reads of the table keep the processor from looking ahead. */   \
        for (size_t j = (size_t)k + 256; j < (size_t)stop + 256; j += 16) {             \
            __builtin_prefetch(cells + j), __builtin_prefetch(cells + j + 8);           \
            __builtin_prefetch(columns + j);                                            \
        }                                                                               \
        if (is_transposed)                                                              \
            for (; k < stop; k++) table[columns[k]] += own * cells[k];                  \
        else {                                                                          \
            for (; k + 1 < stop; k += 2) {                                              \
                own += table[columns[k]] * cells[k];                                    \
                other += table[columns[k + 1]] * cells[k + 1];                          \
            }                                                                           \
            rows[i] = own + other + (k < stop ? table[columns[k]] * cells[k] : 0);      \
        }                                                                               \
    }

/* As `by_code`, for the rows of a CSR matrix. */
static PyObject *by_entries(PyObject *module, PyObject *arguments) {
    struct call call;
    if (!unpack(&call, arguments, 5)) return NULL;
    const int32_t *starts = call.arrays[0].buf, *columns = call.arrays[1].buf;
    const void *data = call.arrays[2].buf;
    double *restrict table = ARRAY(3), *restrict rows = ARRAY(4);
    size_t n = LENGTH(4), is_transposed = call.option;
    Py_BEGIN_ALLOW_THREADS
    if (call.arrays[2].itemsize == 4) { BY_ENTRY(any_float) }
    else { BY_ENTRY(any_double) }
    Py_END_ALLOW_THREADS
    release(&call);
    Py_RETURN_NONE;
}

/* A counting sort. `next` comes with the place at which each code's rows start. */
static PyObject *sort_codes(PyObject *module, PyObject *arguments) {
    struct call call;
    if (!unpack(&call, arguments, 3)) return NULL;
    const int16_t *codes = call.arrays[0].buf;
    int64_t *restrict next = call.arrays[1].buf, *restrict places = call.arrays[2].buf;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0, n = LENGTH(2); i < n; i++) places[i] = next[codes[i]]++;
    Py_END_ALLOW_THREADS
    release(&call);
    Py_RETURN_NONE;
}

static PyObject *limit_lanes(PyObject *module, PyObject *most) {
    choose_loops(PyLong_AsLong(most));
    return PyErr_Occurred() ? NULL : PyLong_FromLong(chosen->lanes);
}

static PyMethodDef functions[] = {
    {"products", products, METH_VARARGS, "(matrix, centre, coef, out, is_squared)"},
    {"probe", probe, METH_VARARGS, "(matrix, centre, probes, eta, norms, 0)"},
    {"moments", moments, METH_VARARGS, "(matrix, centre, by, first, second, 0)"},
    {"gradient", gradient, METH_VARARGS, "(matrix, centre, coef, y, weights, eta, out, loss)"},
    {"grams", grams, METH_VARARGS, "(matrix, centre, weights, residuals, grams, products, n_grams)"},
    {"expand", expand, METH_VARARGS,
     "(matrix, centre, coef, plan, y, weights, repeats, offset, terms, leverages, gradients, "
     "*factors, totals, grams, products, loss)"},
    {"expand_targets", expand_targets, METH_VARARGS, "(matrix, centre, *as in struct targets, loss)"},
    {"by_group", by_group, METH_VARARGS,
     "(matrix, centre, residuals, groups, shares, n_slots, codes, places, table, width)"},
    {"derivatives", derivatives, METH_VARARGS, "(y, eta, values, slopes, curvatures, loss)"},
    {"by_code", by_code, METH_VARARGS, "(codes, table, rows, is_transposed)"},
    {"by_factors", by_factors, METH_VARARGS, "(firsts, table, rows, *16 codes, is_transposed)"},
    {"by_entries", by_entries, METH_VARARGS, "(starts, columns, data, table, rows, is_transposed)"},
    {"sort_codes", sort_codes, METH_VARARGS, "(codes, next, places, 0)"},
    {"limit_lanes", limit_lanes, METH_O, "Use narrower vectors, for tests. Returns their width."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loops", NULL, 0, functions};

PyMODINIT_FUNC PyInit__loops(void) {
    choose_loops(8);
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* The loops share no state, and run without the lock anyway. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
