#include "panel.h"

INLINE void multiply_rows(Panel out, Write write, const Matrix *a, Panel b, Ahead *ahead, int64_t first, int rows,
                          int vectors) {
    Vector sums[PANEL_ROWS][PANEL_VECTORS] = {{{0}}};
    const float *column = a->data + first * a->row_stride, *row = b.data;
    const char *next = ahead->at;
    if (a->columns < 1) __builtin_unreachable();
    FOR(k, a->columns) {
        __builtin_prefetch(next, 0, 2);
        UNROLLED(r, rows) UNROLLED(v, vectors) sums[r][v] += column[r * a->row_stride] * load(row + v * LANES);
        column += a->column_stride, row += b.row_stride, next += ahead->step;
    }
    ahead->at = next;
#define EACH_SUM UNROLLED(r, rows) UNROLLED(v, vectors)
#define PLACE (out.data + (first + r) * out.row_stride + v * LANES)
    if (write == ADD) EACH_SUM sums[r][v] += load(PLACE);
    if (write == STREAM) EACH_SUM stream(PLACE, sums[r][v]);
    else EACH_SUM store(PLACE, sums[r][v]);
}

INLINE void multiply_vectors(Panel out, Write write, const Matrix *a, Panel b, Ahead *ahead, int vectors) {
    for (int64_t first = 0, left; (left = a->rows - first);) {
        /* The last two bands share their rows: a thin one would leave the arithmetic units waiting. */
        const int64_t rows = left <= PANEL_ROWS ? left : least(PANEL_ROWS, (left + 1) / 2);
        UNROLLED(n, PANEL_ROWS) if (rows == n + 1) multiply_rows(out, write, a, b, ahead, first, n + 1, vectors);
        first += rows;
    }
}

void multiply_panel(Panel out, Write write, const Matrix *a, Panel b, int64_t width, Ahead *ahead) {
    Ahead idle = {(const char *)b.data, 0};
    UNROLLED(v, PANEL_VECTORS)
        if (width == (v + 1) * LANES) multiply_vectors(out, write, a, b, ahead ? ahead : &idle, v + 1);
}
