/* A matrix times a panel, which is a matrix only a few vectors wide. All products and transforms are made of these. */
#pragma once

#include "vector.h"

#define PANEL_VECTORS (REGISTERS / 8)
#define PANEL (PANEL_VECTORS * LANES) /* the most columns */
#define PANEL_ROWS 6                  /* of the result, whose sums then fill three quarters of the registers */

typedef struct {
    const float *data;
    int64_t rows, columns, row_stride, column_stride;
} Matrix;

typedef struct {
    float *data;
    int64_t row_stride;
} Panel;

/* Streamed rows bypass the cache, and must be aligned. */
typedef enum { SET, ADD, STREAM } Write;

/* Memory that is needed next. It is fetched `step` bytes at a time, as a product advances. */
typedef struct {
    const char *at;
    int64_t step;
} Ahead;

INLINE Matrix matrix(const float *data, int64_t rows, int64_t columns) {
    return (Matrix){data, rows, columns, columns, 1};
}

INLINE Matrix transposed(Matrix a) { return (Matrix){a.data, a.columns, a.rows, a.column_stride, a.row_stride}; }

/* Spreads the fetching of `floats` over `products` products with matrices like `a`. */
INLINE Ahead fetching(const float *from, int64_t floats, Matrix a, int64_t products) {
    const int64_t steps = products * divide_up(a.rows, PANEL_ROWS) * a.columns;
    return (Ahead){(const char *)from, least(64, divide_up(floats * sizeof(float), steps))};
}

/* out = a b, for panels of `width` columns: a multiple of LANES, up to PANEL. `ahead` may be NULL. */
void multiply_panel(Panel out, Write write, const Matrix *a, Panel b, int64_t width, Ahead *ahead);
