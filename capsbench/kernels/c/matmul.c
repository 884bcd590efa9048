/* Batched matrix products with any strides, for processors whose widest vectors PyTorch's BLAS leaves unused. */
#include "panel.h"
#include "threads.h"

#define DEPTH 128 /* rows of b in a panel, which then stays in the nearest cache */
#define BAND 768  /* rows of a that pass one panel, and stay in the cache for the next */

typedef struct {
    const float *data;
    int64_t batch_stride, row_stride, column_stride;
} Matrices;

/* native.py mirrors this. out [count, rows, columns] = a [count, rows, depth] b [count, depth, columns] */
typedef struct {
    int64_t count, rows, depth, columns, parts;
    Matrices a, b;
    float *out;
} Product;

/* What one panel of b adds to a band of the output. */
typedef struct {
    const float *a, *b;
    float *out;
    int64_t rows, depth, columns;
    int is_first;
} Band;

/* The memory of the next panel, which is too scattered for the processor to foresee. */
typedef struct {
    const float *start;
    int64_t count, length, stride;
} Runs;

static void multiply_band(const Product *p, const Band *band, Panel b, Runs ahead) {
    const int64_t share = divide_up(ahead.count * PANEL_ROWS, band->rows);
    const int64_t width = divide_up(band->columns, LANES) * LANES;
    for (int64_t row = 0, run = 0; row < band->rows; row += PANEL_ROWS) {
        const int64_t rows = least(PANEL_ROWS, band->rows - row);
        const Matrix a = {band->a + row * p->a.row_stride, rows, band->depth, p->a.row_stride, p->a.column_stride};
        float *out = band->out + row * p->columns, spare[PANEL_ROWS][PANEL];
        for (int64_t end = least(run + share, ahead.count); run < end; run++)
            prefetch(ahead.start + run * ahead.stride, ahead.length);
        FOR(r, rows) prefetch(out + r * p->columns, band->columns);
        if (width == band->columns) {
            multiply_panel((Panel){out, p->columns}, band->is_first ? SET : ADD, &a, b, width, NULL);
            continue;
        }
        multiply_panel((Panel){spare[0], PANEL}, SET, &a, b, width, NULL);
        FOR(r, rows) FOR(n, band->columns)
            out[r * p->columns + n] = spare[r][n] + (band->is_first ? 0 : out[r * p->columns + n]);
    }
}

static void pack(float *panel, const float *b, const Matrices *strides, int64_t depth, int64_t columns) {
    if (columns % LANES) memset(panel, 0, depth * PANEL * sizeof(float));
    if (strides->row_stride == 1) {
        copy_transposed(panel, PANEL, b, strides->column_stride, columns, depth);
        return;
    }
    const int64_t whole = strides->column_stride == 1 ? columns / LANES * LANES : 0;
    FOR(k, depth) {
        const float *row = b + k * strides->row_stride;
        for (int64_t n = 0; n < whole; n += LANES) store(panel + k * PANEL + n, load(row + n));
        for (int64_t n = whole; n < columns; n++) panel[k * PANEL + n] = row[n * strides->column_stride];
    }
}

/* Steps go through the depth, then the panels, the bands and the matrices. */
static Band band_at(const Product *p, int64_t step) {
    const int64_t slabs = divide_up(p->depth, DEPTH), panels = divide_up(p->columns, PANEL);
    const int64_t bands = divide_up(p->rows, BAND), task = step / slabs, matrix = task / panels / bands;
    const int64_t row = task / panels % bands * BAND, column = task % panels * PANEL, k = step % slabs * DEPTH;
    return (Band){
        .a = p->a.data + matrix * p->a.batch_stride + row * p->a.row_stride + k * p->a.column_stride,
        .b = p->b.data + matrix * p->b.batch_stride + k * p->b.row_stride + column * p->b.column_stride,
        .out = p->out + (matrix * p->rows + row) * p->columns + column,
        .rows = least(BAND, p->rows - row),
        .depth = least(DEPTH, p->depth - k),
        .columns = least(PANEL, p->columns - column),
        .is_first = k == 0,
    };
}

/* Each number is summed by one part, in one order, so the number of parts changes no result. */
static void multiply_part(const void *job, int64_t part, void *panel) {
    const Product *p = job;
    const int64_t tasks = p->count * divide_up(p->rows, BAND) * divide_up(p->columns, PANEL);
    const int64_t slabs = divide_up(p->depth, DEPTH), end = tasks * (part + 1) / p->parts * slabs;
    for (int64_t step = tasks * part / p->parts * slabs; step < end; step++) {
        const Band band = band_at(p, step), next = band_at(p, least(step + 1, end - 1));
        const Runs ahead = p->b.row_stride == 1 ? (Runs){next.b, next.columns, next.depth, p->b.column_stride}
                                                : (Runs){next.b, next.depth, next.columns, p->b.row_stride};
        pack(panel, band.b, &p->b, band.depth, band.columns);
        multiply_band(p, &band, (Panel){panel, PANEL}, ahead);
    }
}

EXPORTED int capsbench_multiply(const Product *product) {
    return run_tasks(multiply_part, product, product->parts, product->parts, DEPTH * PANEL * sizeof(float));
}
