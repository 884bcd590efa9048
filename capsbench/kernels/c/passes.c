/* The agreement and the moments pass, and the sums under given couplings. agree_torch.py, moments_torch.py and
 * given.py have the algebra.
 *
 * I children of K dimensions, J parents of D dimensions; K and D are multiples of 4. The lanes of a vector are
 * images, so every sum but dW's is elementwise. For a block of images and a tile of children, the votes are formed
 * once and stay in the cache. */
#include "threads.h"
#include "vector.h"

#define VECTORS (REGISTERS / 8) /* in a block: four rows of sums then fill half the registers */
#define BLOCK (VECTORS * LANES) /* images */
#define TILE_BYTES (384 << 10)  /* of votes */
#define EACH(v) UNROLLED(v, VECTORS)

typedef Vector Row[VECTORS]; /* one number for each image of a block */

/* native.py mirrors this. A parent is `q` [D], with room for its mass if that is wanted; or in the moments pass its
 * centre, precision and bias [2D + 1]. */
typedef struct {
    int64_t batch, children, in_dim, parents, out_dim;
    int64_t moments, mass, zero_logit, detach;
    int64_t image_parts, child_parts;                 /* parts that share a sum each write their own copy of it */
    const float *u, *weight, *parent, *activation;    /* [B, I, K], [I, K, J, D], [B, J, parent], [B, I] */
    const float *grad;                                /* [B, J, parent] */
    float *normaliser;                                /* [B, I] */
    float *sums;                                      /* [child_parts, B, J, parent]; backward, the parents' gradient */
    float *d_u, *d_weight, *d_activation;             /* d_weight is [image_parts, I, K, J, D], and starts at zero */
    const float *couplings;                           /* [I, J, B], if they are given in place of the softmax */
    float *dots;                                      /* [I, J, B], if the logits are wanted in its place */
} Pass;

/* One part's working memory, and where in the pass it stands. */
typedef struct {
    int64_t K, J, D, width;               /* width: of a parent */
    int64_t image, images, child, tile;   /* the first and the count, of the block and of the tile */
    Row *parent, *grad, *sums;            /* [J, width] */
    Row *u, *d_u;                         /* [tile, K] */
    Row *votes, *d_vote;                  /* [J, tile, D], less the centre in the moments pass; [D] */
    Row *coupling, *gain;                 /* [tile, J]: the logits, then c; the gradient of c, then of the logits */
    Row *activation, *normaliser;         /* [tile]; backward, the activation gives way to its gradient */
} Cache;

INLINE int64_t parent_width(const Pass *pass) { return pass->out_dim + (pass->moments ? pass->out_dim + 1 : pass->mass); }

INLINE int64_t most_in_tile(const Pass *pass) {
    return least(16, divide_up(TILE_BYTES, pass->parents * pass->out_dim * sizeof(Row)));
}

/* Places the arrays in `scratch`, if there is any, and returns the bytes that they take. */
static size_t lay_out(Cache *c, const Pass *pass, Row *scratch) {
    *c = (Cache){.K = pass->in_dim, .J = pass->parents, .D = pass->out_dim, .width = parent_width(pass)};
    int64_t tile = most_in_tile(pass), rows = 0;
#define PLACE(array, count) (c->array = scratch ? scratch + rows : NULL, rows += (count))
    PLACE(parent, c->J * c->width), PLACE(grad, c->J * c->width), PLACE(sums, c->J * c->width);
    PLACE(u, tile * c->K), PLACE(d_u, tile * c->K);
    PLACE(votes, c->J * tile * c->D), PLACE(d_vote, c->D);
    PLACE(coupling, tile * c->J), PLACE(gain, tile * c->J);
    PLACE(activation, tile), PLACE(normaliser, tile);
    return rows * sizeof(Row);
}

/* `count` columns of a [B, stride] matrix, for the block's images. Lanes beyond the batch are zero. */
static void read_rows(const Cache *c, Row *rows, const float *matrix, int64_t stride, int64_t count) {
    if (c->images < BLOCK) memset(rows, 0, count * sizeof(Row));
    copy_transposed((float *)rows, BLOCK, matrix + c->image * stride, stride, c->images, count);
}

static void write_rows(const Cache *c, const Row *rows, float *matrix, int64_t stride, int64_t count) {
    copy_transposed(matrix + c->image * stride, stride, (const float *)rows, BLOCK, count, c->images);
}

/* The tile's rows of an [I, J, B] array. */
static void read_couplings(const Cache *c, Row *rows, const float *array, int64_t batch) {
    if (c->images < BLOCK) memset(rows, 0, c->tile * c->J * sizeof(Row));
    FOR(n, c->tile * c->J) memcpy(rows[n], array + (c->child * c->J + n) * batch + c->image, c->images * sizeof(float));
}

static void write_couplings(const Cache *c, const Row *rows, float *array, int64_t batch) {
    FOR(n, c->tile * c->J) memcpy(array + (c->child * c->J + n) * batch + c->image, rows[n], c->images * sizeof(float));
}

/* sums[n] += sum over m < count of weight[n * n_stride + m * m_stride] rows[m], for n < 4 */
INLINE void multiply(Row *sums, const float *weight, int64_t n_stride, int64_t m_stride, const Row *rows,
                     int64_t count) {
    if (count < 1) __builtin_unreachable();
    FOR(m, count) UNROLLED(n, 4) {
        float w = weight[n * n_stride + m * m_stride];
        EACH(v) sums[n][v] += w * rows[m][v];
    }
}

/* The votes of the tile's child t for parent j, their logit and, backward, the gradient of their coupling. */
INLINE void vote(const Cache *c, const float *weight, int64_t t, int64_t j, int moments, int backward) {
    const int64_t K = c->K, J = c->J, D = c->D;
    const Row *parent = c->parent + j * c->width, *grad = c->grad + j * c->width, *u = c->u + t * K;
    Row *votes = c->votes + (j * c->tile + t) * D, logit = {{0}}, gain = {{0}};
    for (int64_t first = 0; first < D; first += 4) {
        Row four[4];
        UNROLLED(n, 4) EACH(v) four[n][v] = moments ? -parent[first + n][v] : splat(0);
        multiply(four, weight + first, 1, J * D, u, K);
        UNROLLED(n, 4) EACH(v) {
            int64_t d = first + n;
            Vector x = votes[d][v] = four[n][v];
            logit[v] += x * (moments ? x * parent[D + d][v] : parent[d][v]);
            if (backward) gain[v] += x * (moments ? grad[d][v] + x * grad[D + d][v] : grad[d][v]);
        }
    }
    EACH(v) {
        c->coupling[t * J + j][v] = moments ? parent[2 * D][v] - 0.5f * logit[v] : logit[v];
        if (backward) c->gain[t * J + j][v] = c->width > D ? grad[c->width - 1][v] + gain[v] : gain[v];
    }
}

/* Child t's logits become its couplings, times its activation in the moments pass. */
INLINE void softmax(const Cache *c, int64_t t, int moments, int zero_logit) {
    Row *coupling = c->coupling + t * c->J, top, total;
    EACH(v) top[v] = zero_logit ? splat(0) : coupling[0][v];
    FOR(j, c->J) EACH(v) top[v] = choose(coupling[j][v] > top[v], coupling[j][v], top[v]);
    EACH(v) total[v] = zero_logit ? bounded_exp(-top[v]) : splat(0);
    FOR(j, c->J) EACH(v) total[v] += coupling[j][v] = bounded_exp(coupling[j][v] - top[v]);
    EACH(v) {
        c->normaliser[t][v] = top[v] + log_from_one(total[v]);
        Vector scale = (moments ? c->activation[t][v] : splat(1)) / total[v];
        FOR(j, c->J) coupling[j][v] *= scale;
    }
}

/* The same from the saved normaliser, with the gradients of the logits and of the activation. */
INLINE void softmax_backward(const Cache *c, int64_t t, int moments, int detach) {
    Row *coupling = c->coupling + t * c->J, *gain = c->gain + t * c->J, mean = {{0}};
    FOR(j, c->J) EACH(v) {
        coupling[j][v] = bounded_exp(coupling[j][v] - c->normaliser[t][v]);
        mean[v] += coupling[j][v] * gain[j][v];
    }
    FOR(j, c->J) EACH(v) {
        if (moments) coupling[j][v] *= c->activation[t][v];
        gain[j][v] = detach ? splat(0) : coupling[j][v] * (gain[j][v] - mean[v]);
    }
    EACH(v) c->activation[t][v] = mean[v];
}

/* Adds the tile's weighted votes to parent j's sums. */
INLINE void gather_votes(const Cache *c, int64_t j, int moments) {
    const int64_t D = c->D;
    Row *sums = c->sums + j * c->width;
    for (int64_t d = 0; d < D; d += 2) {
        Row first[2] = {{{0}}}, second[2] = {{{0}}};
        FOR(t, c->tile) UNROLLED(n, 2) EACH(v) {
            Vector x = c->votes[(j * c->tile + t) * D + d + n][v], weighted = c->coupling[t * c->J + j][v] * x;
            first[n][v] += weighted;
            if (moments) second[n][v] += weighted * x;
        }
        UNROLLED(n, 2) EACH(v) {
            sums[d + n][v] += first[n][v];
            if (moments) sums[D + d + n][v] += second[n][v];
        }
    }
    if (c->width > D) FOR(t, c->tile) EACH(v) sums[c->width - 1][v] += c->coupling[t * c->J + j][v];
}

/* The gradient of child t's votes for parent j, and their share of the parent's gradient. */
INLINE void vote_gradient(const Cache *c, int64_t t, int64_t j, int moments) {
    const int64_t D = c->D;
    const Row *parent = c->parent + j * c->width, *grad = c->grad + j * c->width;
    const Row *votes = c->votes + (j * c->tile + t) * D;
    Row *d_parent = c->sums + j * c->width, *d_vote = c->d_vote, coupling, d_logit;
    EACH(v) coupling[v] = c->coupling[t * c->J + j][v], d_logit[v] = c->gain[t * c->J + j][v];
    FOR(d, D) EACH(v) {
        Vector x = votes[d][v];
        if (moments) {
            Vector pull = d_logit[v] * x;
            Vector d_x = coupling[v] * (grad[d][v] + 2 * x * grad[D + d][v]) - pull * parent[D + d][v];
            d_vote[d][v] = d_x;
            d_parent[d][v] -= d_x;
            d_parent[D + d][v] -= 0.5f * pull * x;
        } else {
            d_vote[d][v] = coupling[v] * grad[d][v] + d_logit[v] * parent[d][v];
            d_parent[d][v] += d_logit[v] * x;
        }
    }
    if (moments) EACH(v) d_parent[2 * D][v] += d_logit[v];
}

/* From that gradient to child t's and to W_tj's, four of the child's dimensions at a time. */
INLINE void child_and_weight_gradients(const Cache *c, const float *weight, float *d_weight, int64_t t) {
    typedef float Four __attribute__((vector_size(16), aligned(4)));
    const int64_t K = c->K, D = c->D, stride = c->J * D;
    const Row *u = c->u + t * K, *d_vote = c->d_vote;
    Row *d_u = c->d_u + t * K;
    for (int64_t k = 0; k < K; k += 4) {
        Row four[4];
        UNROLLED(n, 4) EACH(v) four[n][v] = d_u[k + n][v];
        multiply(four, weight + k * stride, stride, 1, d_vote, D);
        UNROLLED(n, 4) EACH(v) d_u[k + n][v] = four[n][v];

        for (int64_t d = 0; d < D; d += 4) {
            Vector products[16] = {{0}}; /* [4 of K, 4 of D], still to be summed over their lanes */
            EACH(v) UNROLLED(n, 16) products[n] += u[k + n / 4][v] * d_vote[d + n % 4][v];
            union { Vector vectors[16 / LANES]; Four rows[4]; } sums;
            UNROLLED(n, 16 / LANES) sums.vectors[n] = sum_each(products + n * LANES);
            UNROLLED(n, 4) *(Four *)(d_weight + (k + n) * stride + d) += sums.rows[n];
        }
    }
}

/* A slice of the next tile's inputs and of this one's outputs, none of which the processor foresees.
 * Not inlined, so that it takes no registers from the votes. */
static __attribute__((noinline)) void look_ahead(const Pass *pass, const Cache *c, const float *d_weight, int turn) {
    const int64_t I = pass->children, K = c->K, J = c->J, D = c->D, tile = c->tile;
    const int64_t next = least(tile, I - c->child - tile), slice = (c->child * J + turn) * K * D;
    if (turn < next * J) prefetch(pass->weight + slice + tile * K * J * D, K * D);
    if (d_weight) prefetch(d_weight + slice, K * D);
    for (int64_t n = turn; n < c->images; n += J * tile) {
        const int64_t children = ((c->image + n) * I + c->child) * K;
        prefetch(pass->u + children + tile * K, next * K);
        if (d_weight) prefetch(pass->d_u + children, tile * K);
    }
}

INLINE void route_tile(const Pass *pass, const Cache *c, float *d_weight, int moments, int backward) {
    const int64_t I = pass->children, K = c->K, J = c->J, D = c->D, tile = c->tile;
#define WEIGHT(t, j) (((c->child + (t)) * K * J + (j)) * D)
    read_rows(c, c->u, pass->u + c->child * K, I * K, tile * K);
    if (moments) read_rows(c, c->activation, pass->activation + c->child, I, tile);
    FOR(j, J) FOR(t, tile) {
        look_ahead(pass, c, d_weight, j * tile + t);
        vote(c, pass->weight + WEIGHT(t, j), t, j, moments, backward);
    }
    if (pass->dots) write_couplings(c, c->coupling, pass->dots, pass->batch);
    if (pass->couplings) { /* backward, they are the logits' gradient */
        if (backward) memset(c->coupling, 0, tile * J * sizeof(Row));
        read_couplings(c, backward ? c->gain : c->coupling, pass->couplings, pass->batch);
    } else if (pass->dots) {
        return;
    } else if (backward) {
        read_rows(c, c->normaliser, pass->normaliser + c->child, I, tile);
        FOR(t, tile) softmax_backward(c, t, moments, pass->detach);
    } else {
        FOR(t, tile) softmax(c, t, moments, pass->zero_logit);
        write_rows(c, c->normaliser, pass->normaliser + c->child, I, tile);
    }
    if (!backward) {
        FOR(j, J) gather_votes(c, j, moments);
        return;
    }
    memset(c->d_u, 0, tile * K * sizeof(Row));
    FOR(j, J) FOR(t, tile) {
        vote_gradient(c, t, j, moments);
        child_and_weight_gradients(c, pass->weight + WEIGHT(t, j), d_weight + WEIGHT(t, j), t);
    }
    write_rows(c, c->d_u, pass->d_u + c->child * K, I * K, tile * K);
    if (moments) write_rows(c, c->activation, pass->d_activation + c->child, I, tile);
}

INLINE void route_part(const Pass *pass, int64_t part, void *scratch, int moments, int backward) {
    Cache c;
    lay_out(&c, pass, scratch);
    const int64_t B = pass->batch, I = pass->children, blocks = divide_up(B, BLOCK), length = c.J * c.width;
    const int64_t image_part = part / pass->child_parts, child_part = part % pass->child_parts;
    const int64_t end = I * (child_part + 1) / pass->child_parts, most = most_in_tile(pass);
    float *d_weight = backward ? pass->d_weight + image_part * I * c.K * c.J * c.D : NULL;
    for (int64_t block = image_part; block < blocks; block += pass->image_parts) {
        c.image = block * BLOCK, c.images = least(BLOCK, B - c.image);
        read_rows(&c, c.parent, pass->parent, length, length);
        if (backward) read_rows(&c, c.grad, pass->grad, length, length);
        memset(c.sums, 0, length * sizeof(Row));
        for (c.child = I * child_part / pass->child_parts; c.child < end; c.child += c.tile) {
            c.tile = least(most, end - c.child);
            route_tile(pass, &c, d_weight, moments, backward);
        }
        write_rows(&c, c.sums, pass->sums + child_part * B * length, length, length);
    }
}

/* Four copies of the loops, each with its flags fixed. */
static void agree_forward(const void *pass, int64_t part, void *scratch) { route_part(pass, part, scratch, 0, 0); }
static void agree_backward(const void *pass, int64_t part, void *scratch) { route_part(pass, part, scratch, 0, 1); }
static void moments_forward(const void *pass, int64_t part, void *scratch) { route_part(pass, part, scratch, 1, 0); }
static void moments_backward(const void *pass, int64_t part, void *scratch) { route_part(pass, part, scratch, 1, 1); }

/* Backward if the pass has a `grad`. */
EXPORTED int capsbench_route(const Pass *pass) {
    Work *forward = pass->moments ? moments_forward : agree_forward;
    Work *backward = pass->moments ? moments_backward : agree_backward;
    Cache sizes;
    const int64_t parts = pass->image_parts * pass->child_parts;
    return run_tasks(pass->grad ? backward : forward, pass, parts, parts, lay_out(&sizes, pass, NULL));
}
