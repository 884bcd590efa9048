/* Vectors of floats, as wide as the instructions that this copy of the library is compiled for.
 * They are GCC's and Clang's portable vectors, so one source serves x86 and ARM. */
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __SSE__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define STREAMING_STORE _mm512_stream_ps
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
#define LANES 8
#define STREAMING_STORE _mm256_stream_ps
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#define LANES 4
#define STREAMING_STORE _mm_stream_ps
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define FOR(index, count) for (int64_t index = 0; index < (count); index++)
#define UNROLLED(index, count) _Pragma("GCC unroll 16") FOR(index, count) /* so that arrays live in registers */

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1)));

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (Integers){lanes})
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Vector splat(float x) { return x - (Vector){0}; }

INLINE Vector load(const float *from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Vector x) { memcpy(to, &x, sizeof x); }

/* A store that bypasses the cache, to an aligned address. */
INLINE void stream(float *to, Vector x) {
#ifdef __SSE__
    STREAMING_STORE(to, x);
#else
    store(to, x);
#endif
}

INLINE Integers load_mask(const int8_t *from) { return __builtin_convertvector(*(const Bytes *)from, Integers); }

INLINE void store_mask(int8_t *to, Integers mask) { *(Bytes *)to = __builtin_convertvector(mask, Bytes); }

INLINE void prefetch(const float *from, int64_t count) {
    for (int64_t n = 0; n < count; n += 16) __builtin_prefetch(from + n, 0, 2); /* lines of 64 bytes, to level 2 */
}

INLINE Vector choose(Integers mask, Vector yes, Vector no) {
    return (Vector)((mask & (Integers)yes) | (~mask & (Integers)no));
}

/* exp(x) to 2e-7, with x held within [-50, 0], as in tiles.py. NaN stays NaN. */
INLINE Vector bounded_exp(Vector x) {
    x = choose(x < -50.0f, splat(-50.0f), x);
    x = choose(x > 0.0f, splat(0.0f), x);
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f; /* x - n ln 2, with ln 2 in two parts */
    Vector series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (Vector)(((Integers)shifted - (Integers)splat(rounder) + 127) << 23); /* times 2^n */
}

/* log(x) for x >= 1: a float's bits are nearly its logarithm, and Newton's method does the rest. */
INLINE Vector log_from_one(Vector x) {
    Vector y = __builtin_convertvector((Integers)x - (Integers)splat(1), Vector) * (0.693147181f / (1 << 23));
    UNROLLED(step, 3) y += x * bounded_exp(-y) - 1;
    return y;
}

/* Transposes LANES vectors in place. */
INLINE void transpose(Vector *rows) {
    UNROLLED(level, __builtin_ctz(LANES)) {
        Vector next[LANES];
        UNROLLED(n, LANES / 2) {
            next[n] = SHUFFLE(rows[2 * n], rows[2 * n + 1], EVEN_LANES);
            next[n + LANES / 2] = SHUFFLE(rows[2 * n], rows[2 * n + 1], ODD_LANES);
        }
        UNROLLED(n, LANES) rows[n] = next[n];
    }
}

/* The sum of each of LANES vectors, which it overwrites. */
INLINE Vector sum_each(Vector *rows) {
    UNROLLED(level, __builtin_ctz(LANES)) UNROLLED(n, LANES / 2 >> level) {
        Vector a = rows[2 * n], b = rows[2 * n + 1];
        rows[n] = SHUFFLE(a, b, EVEN_LANES) + SHUFFLE(a, b, ODD_LANES);
    }
    return rows[0];
}

/* to[column][row] = from[row][column] */
static inline void copy_transposed(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                                   int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t column = 0; column < columns; column += LANES) {
            const float *source = from + row * from_stride + column;
            float *target = to + column * to_stride + row;
            if (row + LANES <= rows && column + LANES <= columns) {
                Vector square[LANES];
                UNROLLED(n, LANES) square[n] = load(source + n * from_stride);
                transpose(square);
                UNROLLED(n, LANES) store(target + n * to_stride, square[n]);
            } else {
                FOR(r, least(LANES, rows - row)) FOR(c, least(LANES, columns - column))
                    target[c * to_stride + r] = source[r * from_stride + c];
            }
        }
}
