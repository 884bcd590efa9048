/* The primary convolution by Winograd's minimal filtering. winograd_native.py has the algebra.
 *
 * It has three stages each way. Images and filters are evaluated at the points; at each point they are multiplied;
 * and the products are interpolated to maps. The lanes of a vector are channels, and a task takes one panel of them.
 * The stem, which is the convolution and ReLU below, may be computed in passing, so that its output is never stored. */
#include "panel.h"
#include "threads.h"

#define TAPS 9
#define PHASES 4         /* even or odd rows, by even or odd columns */
#define GROUP 8          /* images or filters in a task */
#define STEM_ROWS 4      /* in one of the stem's tiles */
#define STEM_POINTS 12   /* which no axis of the primary convolution exceeds */
#define GAP 16           /* floats, which keep strides off the powers of two that crowd one set of the cache */
#define CACHED (4 << 20) /* floats: an array that is larger is streamed to memory */

typedef struct {
    int64_t pixels, tiles, outputs, points; /* outputs and points are a tile's; the odd phase lacks the last point */
    const float *data, *filter, *out;       /* [2, points, points], [2, points, 5], [points, outputs] */
} Axis;

/* Arrays that have a gradient. */
typedef struct {
    float *features;    /* [images, y.pixels, x.pixels, channels], unless there is a stem */
    float *stem_weight; /* [STEM_POINTS, TAPS colours, channels]; each group of images has its own gradient */
    float *stem_bias;   /* [channels], likewise */
    float *weight;      /* [filters, TAPS, TAPS, channels] */
    float *values;      /* [points, phases, panels, filters + tiles, width], with gaps */
    float *products;    /* [points, tiles, filters], with gaps */
    float *maps;        /* [images, y.tiles y.outputs, x.tiles x.outputs, filters] */
} Arrays;

/* winograd_native.py mirrors this. Channels and filters are multiples of 16. */
typedef struct {
    int64_t images, channels, filters, colours, threads;
    Axis y, x;
    const float *stem_rows; /* the images, evaluated down their columns: [images, tiles, STEM_POINTS, row, colours] */
    const float *stem_out;  /* [STEM_POINTS, STEM_ROWS] */
    int8_t *active;         /* where the stem's ReLU lets its input through, laid out as the planes are */
    Arrays of, d;           /* backward if there is a `d.maps`; without a `d.weight`, that gradient is skipped */
} Conv;

/* Rows and columns of panel rows. */
typedef struct {
    float *data;
    int64_t y_stride, x_stride;
} Grid;

/* A task's scratch memory. */
typedef struct {
    float *plane;   /* one image's features: [span(y), span(x), width] */
    float *between; /* what lies between two products */
    float *stem;    /* a panel of the stem's weight, or of its gradient */
} Scratch;

INLINE const Arrays *in_hand(const Conv *c) { return c->d.maps ? &c->d : &c->of; }

INLINE int64_t span(Axis axis) { return 2 * axis.tiles * axis.outputs + TAPS - 1; }

INLINE int64_t tile_count(const Conv *c) { return c->images * c->y.tiles * c->x.tiles; }

INLINE int64_t panel_width(int64_t columns) { return least(PANEL, columns & -columns); }

INLINE int64_t stem_depth(const Conv *c) { return TAPS * c->colours; }

INLINE int64_t values_stride(const Conv *c) { return PHASES * c->channels * (c->filters + tile_count(c)) + GAP; }

INLINE int64_t products_stride(const Conv *c) { return (tile_count(c) + 1) * (c->filters + GAP); }

/* At each point, a phase and a panel of channels have the filters' rows, and then the tiles'. */
INLINE int64_t panel_at(const Conv *c, int64_t phase, int64_t channel) {
    return (phase * c->channels + channel) * (c->filters + tile_count(c));
}

INLINE Grid values_at(const Conv *c, int64_t phase, int64_t channel, int64_t row) {
    float *first = in_hand(c)->values + panel_at(c, phase, channel) + row * panel_width(c->channels);
    return (Grid){first, c->x.points * values_stride(c), values_stride(c)};
}

INLINE Write bulk_write(const Conv *c) { return c->y.points * c->x.points * values_stride(c) > CACHED ? STREAM : SET; }

INLINE Matrix of_data(Axis a, int64_t odd) {
    return (Matrix){a.data + odd * a.points * a.points, a.points - odd, a.points - odd, a.points, 1};
}

INLINE Matrix of_filter(Axis a, int64_t odd) {
    return (Matrix){a.filter + odd * a.points * 5, a.points - odd, 5 - odd, 5, 1};
}

static size_t lay_out(Scratch *s, const Conv *c, float *scratch) {
    const int64_t plane = span(c->y) * span(c->x), between = STEM_POINTS * (span(c->x) + 1);
    if (s) *s = (Scratch){scratch, scratch + plane * PANEL, scratch + (plane + between) * PANEL};
    return (plane + between + STEM_POINTS * stem_depth(c)) * PANEL * sizeof(float);
}

/* out = down in across^T, for each channel. If `in` is far in memory, the rows that follow its own are fetched. */
static void transform(Grid out, Write write, Matrix down, Matrix across, Grid in, int is_far, int64_t width,
                      float *between) {
    const int64_t line = across.rows * width;
    FOR(y, down.columns) {
        const Panel row = {in.data + y * in.y_stride, in.x_stride};
        if (is_far) FOR(x, across.columns) prefetch(row.data + x * in.x_stride + width, width);
        multiply_panel((Panel){between + y * line, width}, SET, &across, row, width, NULL);
    }
    FOR(x, across.rows) {
        const Panel column = {out.data + x * out.x_stride, out.y_stride};
        multiply_panel(column, write, &down, (Panel){between + x * width, line}, width, NULL);
    }
}

static void copy_rows(Panel to, Panel from, int64_t rows, int64_t width) {
    FOR(row, rows) for (int64_t n = 0; n < width; n += LANES)
        store(to.data + row * to.row_stride + n, load(from.data + row * from.row_stride + n));
}

/* One image's features to its plane, or backward their gradient from it. */
static void copy_features(const Conv *c, const Scratch *s, int64_t image, int64_t channel, int64_t width) {
    FOR(y, c->y.pixels) {
        const int64_t place = (image * c->y.pixels + y) * c->x.pixels * c->channels + channel;
        const Panel own = {s->plane + y * span(c->x) * width, width}, row = {in_hand(c)->features + place, c->channels};
        copy_rows(c->d.maps ? row : own, c->d.maps ? own : row, c->x.pixels, width);
    }
}

/* The windows of one row of an evaluated image, [columns, TAPS colours], which overlap in memory. */
INLINE Matrix stem_windows(const Conv *c, int64_t image, int64_t tile, int64_t point) {
    const int64_t row = (image * span(c->y) / STEM_ROWS + tile) * STEM_POINTS + point, length = span(c->x) + TAPS - 1;
    return (Matrix){c->stem_rows + row * length * c->colours, span(c->x) - 1, stem_depth(c), c->colours, 1};
}

INLINE int8_t *active_in(const Conv *c, int64_t image, int64_t channel) {
    return c->active + (image * c->channels + channel) * span(c->y) * span(c->x);
}

static void stem_forward(const Conv *c, const Scratch *s, int64_t image, int64_t channel, int64_t width) {
    const int64_t columns = span(c->x) - 1, line = span(c->x) * width, apart = line + width;
    const Matrix out = transposed(matrix(c->stem_out, STEM_POINTS, STEM_ROWS));
    FOR(tile, span(c->y) / STEM_ROWS) {
        FOR(point, STEM_POINTS) {
            const Matrix windows = stem_windows(c, image, tile, point);
            multiply_panel((Panel){s->between + point * apart, width}, SET, &windows,
                           (Panel){s->stem + point * windows.columns * width, width}, width, NULL);
        }
        FOR(x, columns) {
            const int64_t first = tile * STEM_ROWS * line + x * width;
            float *plane = s->plane + first;
            int8_t *active = active_in(c, image, channel) + first;
            multiply_panel((Panel){plane, line}, SET, &out, (Panel){s->between + x * width, apart}, width, NULL);
            for (int64_t n = 0; n < width; n += LANES) UNROLLED(y, STEM_ROWS) {
                const Vector sum = load(plane + y * line + n) + load(c->of.stem_bias + channel + n);
                const Integers is_active = ~(sum <= 0.0f); /* NaN stays NaN */
                store(plane + y * line + n, choose(is_active, sum, splat(0)));
                store_mask(active + y * line + n, is_active);
            }
        }
    }
}

/* From the plane's gradient, adds to the gradients of the stem's weight and bias. */
static void stem_backward(const Conv *c, const Scratch *s, int64_t image, int64_t channel, int64_t width) {
    float *d_bias = c->d.stem_bias + image / GROUP * c->channels + channel;
    const int64_t columns = span(c->x) - 1, line = span(c->x) * width, apart = line + width;
    const Matrix out = matrix(c->stem_out, STEM_POINTS, STEM_ROWS);
    FOR(tile, span(c->y) / STEM_ROWS) {
        FOR(x, columns) {
            const int64_t first = tile * STEM_ROWS * line + x * width;
            float *plane = s->plane + first;
            const int8_t *active = active_in(c, image, channel) + first;
            for (int64_t n = 0; n < width; n += LANES) {
                Vector total = {0};
                UNROLLED(y, STEM_ROWS) {
                    const Vector d = choose(load_mask(active + y * line + n), load(plane + y * line + n), splat(0));
                    store(plane + y * line + n, d), total += d;
                }
                store(d_bias + n, load(d_bias + n) + total);
            }
            multiply_panel((Panel){s->between + x * width, apart}, SET, &out, (Panel){plane, line}, width, NULL);
        }
        FOR(point, STEM_POINTS) {
            const Matrix windows = transposed(stem_windows(c, image, tile, point));
            multiply_panel((Panel){s->stem + point * windows.rows * width, width}, ADD, &windows,
                           (Panel){s->between + point * apart, width}, width, NULL);
        }
    }
}

/* One image's plane to the values of its tiles, or backward from their gradient. */
static void transform_plane(const Conv *c, const Scratch *s, int64_t image, int64_t channel, int64_t width) {
    const int64_t line = span(c->x) * width, first = c->filters + image * c->y.tiles * c->x.tiles;
    FOR(y, c->y.tiles) FOR(x, c->x.tiles) FOR(phase, PHASES) {
        const int64_t top = 2 * y * c->y.outputs + phase / 2, left = 2 * x * c->x.outputs + phase % 2;
        const Grid pixels = {s->plane + top * line + left * width, 2 * line, 2 * width};
        const Grid values = values_at(c, phase, channel, first + y * c->x.tiles + x);
        const Matrix down = of_data(c->y, phase / 2), across = of_data(c->x, phase % 2);
        if (c->d.maps) transform(pixels, ADD, transposed(down), transposed(across), values, 1, width, s->between);
        else transform(values, bulk_write(c), down, across, pixels, 0, width, s->between);
    }
}

/* A task is a panel of channels, for a group of images. */
static void transform_images(const void *job, int64_t task, void *scratch) {
    const Conv *c = job;
    Scratch s;
    lay_out(&s, c, scratch);
    const int64_t C = c->channels, width = panel_width(C), groups = divide_up(c->images, GROUP), group = task % groups;
    const int64_t channel = task / groups * width, stem_rows = STEM_POINTS * stem_depth(c);
    const int backward = c->d.maps != NULL;
    const Panel stem = {s.stem, width};
    if (backward) memset(s.stem, 0, stem_rows * width * sizeof(float));
    else if (c->colours) copy_rows(stem, (Panel){c->of.stem_weight + channel, C}, stem_rows, width);

    for (int64_t image = group * GROUP; image < least(c->images, (group + 1) * GROUP); image++) {
        if (backward || !c->colours) memset(s.plane, 0, span(c->y) * span(c->x) * width * sizeof(float));
        if (backward) transform_plane(c, &s, image, channel, width);
        (!c->colours ? copy_features : backward ? stem_backward : stem_forward)(c, &s, image, channel, width);
        if (!backward) transform_plane(c, &s, image, channel, width);
    }
    if (backward && c->colours)
        copy_rows((Panel){c->d.stem_weight + group * stem_rows * C + channel, C}, stem, stem_rows, width);
}

/* A task is a group of filters. */
static void transform_filters(const void *job, int64_t task, void *between) {
    const Conv *c = job;
    const int64_t C = c->channels, width = panel_width(C);
    for (int64_t channel = 0; channel < C; channel += width)
        for (int64_t filter = task * GROUP; filter < (task + 1) * GROUP; filter++) FOR(phase, PHASES) {
            const int64_t tap = (filter * TAPS + phase / 2) * TAPS + phase % 2;
            const Grid taps = {in_hand(c)->weight + tap * C + channel, 2 * TAPS * C, 2 * C};
            const Grid values = values_at(c, phase, channel, filter);
            const Matrix down = of_filter(c->y, phase / 2), across = of_filter(c->x, phase % 2);
            FOR(y, down.columns) FOR(x, across.columns)
                prefetch(taps.data + TAPS * TAPS * C + y * taps.y_stride + x * taps.x_stride, width);
            if (c->d.maps) transform(taps, SET, transposed(down), transposed(across), values, 1, width, between);
            else transform(values, bulk_write(c), down, across, taps, 0, width, between);
        }
}

/* A task is an image. */
static void transform_maps(const void *job, int64_t image, void *between) {
    const Conv *c = job;
    const int64_t O = c->filters, width = panel_width(O), line = c->x.tiles * c->x.outputs * O;
    const Matrix down = matrix(c->y.out, c->y.points, c->y.outputs);
    const Matrix across = matrix(c->x.out, c->x.points, c->x.outputs);
    FOR(y, c->y.tiles) FOR(x, c->x.tiles) for (int64_t filter = 0; filter < O; filter += width) {
        const int64_t band = image * c->y.tiles + y, tile = band * c->x.tiles + x, stride = products_stride(c);
        const Grid maps = {in_hand(c)->maps + band * c->y.outputs * line + x * c->x.outputs * O + filter, line, O};
        const Grid products = {in_hand(c)->products + tile * (O + GAP) + filter, c->x.points * stride, stride};
        if (c->d.maps) transform(products, SET, down, across, maps, 0, width, between);
        else transform(maps, SET, transposed(down), transposed(across), products, 1, width, between);
    }
}

/* products (+)= tiles filters^T, for one panel of channels. The panel that follows it is the next one needed. */
static void multiply_forward(const Conv *c, int64_t point, int64_t panel, Write write, float *turned) {
    const int64_t O = c->filters, width = panel_width(c->channels), wide = panel_width(O);
    const float *filters = c->of.values + panel;
    const Matrix tiles = matrix(filters + O * width, tile_count(c), width);
    Ahead ahead = fetching(filters + (O + tiles.rows) * width, (O + tiles.rows) * width, tiles, O / wide);
    for (int64_t filter = 0; filter < O; filter += wide) {
        const Panel products = {c->of.products + point * products_stride(c) + filter, O + GAP};
        copy_transposed(turned, wide, filters + filter * width, width, wide, width);
        multiply_panel(products, write, &tiles, (Panel){turned, wide}, wide, &ahead);
    }
}

static void multiply_backward(const Conv *c, int64_t point, int64_t panel) {
    const int64_t O = c->filters, M = tile_count(c), width = panel_width(c->channels);
    const Panel filters = {c->of.values + panel, width}, tiles = {filters.data + O * width, width};
    const Panel d_filters = {c->d.values + panel, width}, d_tiles = {d_filters.data + O * width, width};
    const Matrix d_products = {c->d.products + point * products_stride(c), M, O, O + GAP, 1};
    const Matrix turned = transposed(d_products);
    Ahead ahead = fetching(tiles.data + M * width, (O + M) * width, d_products, c->d.weight ? 2 : 1);
    multiply_panel(d_tiles, bulk_write(c), &d_products, filters, width, &ahead);
    if (c->d.weight) multiply_panel(d_filters, bulk_write(c), &turned, tiles, width, &ahead);
}

/* A task is a point. Its products are summed over the phases that have it, and over the channels. */
static void multiply_point(const void *job, int64_t point, void *scratch) {
    const Conv *c = job;
    FOR(phase, PHASES) {
        if (point / c->x.points >= c->y.points - phase / 2 || point % c->x.points >= c->x.points - phase % 2) continue;
        for (int64_t channel = 0; channel < c->channels; channel += panel_width(c->channels)) {
            const int64_t panel = point * values_stride(c) + panel_at(c, phase, channel);
            if (c->d.maps) multiply_backward(c, point, panel);
            else multiply_forward(c, point, panel, phase || channel ? ADD : SET, scratch);
        }
    }
}

EXPORTED int capsbench_convolve(const Conv *c) {
    const int64_t image_tasks = c->channels / panel_width(c->channels) * divide_up(c->images, GROUP);
#define RUN(work, tasks) run_tasks(work, c, tasks, c->threads, lay_out(NULL, c, NULL))
    if (c->d.maps)
        return RUN(transform_maps, c->images) || RUN(multiply_point, c->y.points * c->x.points) ||
               RUN(transform_images, image_tasks) || (c->d.weight && RUN(transform_filters, c->filters / GROUP));
    return RUN(transform_filters, c->filters / GROUP) || RUN(transform_images, image_tasks) ||
           RUN(multiply_point, c->y.points * c->x.points) || RUN(transform_maps, c->images);
}
