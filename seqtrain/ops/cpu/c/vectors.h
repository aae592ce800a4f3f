/* Vectors of floats as wide as the processor's. Tensors hold bf16 if BF16 is defined, else fp32;
   all arithmetic is fp32. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(LANES) /* chosen by a test */
#elif defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef int64_t idx;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

int omp_get_thread_num(void); /* from the OpenMP runtime that torch has loaded */

INLINE idx least(idx a, idx b) { return a < b ? a : b; }
INLINE idx round_up(idx n, idx multiple) { return (n + multiple - 1) / multiple * multiple; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ivec *)numbers;
}

/* Returns `x` in the first n lanes, and `filler` in the rest. */
INLINE vec head_of(vec x, idx n, float filler) {
    return pick(lane_numbers() < (int32_t)n, x, splat(filler));
}

INLINE vec larger(vec a, vec b) {
#ifdef __AVX512F__
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__) && LANES == 8
    return __builtin_ia32_maxps256(a, b);
#else
    return pick(a > b, a, b);
#endif
}

/* These two leave their result in every lane. */
INLINE vec lane_sum(vec x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        x += __builtin_shuffle(x, lane_numbers() ^ step);
    return x;
}

INLINE vec lane_max(vec x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        x = larger(x, __builtin_shuffle(x, lane_numbers() ^ step));
    return x;
}

/* Computes e^x for x <= 0 as 2^n e^r. It gives 0 below e^-60, to avoid slow subnormal numbers. */
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693145752f - n * 1.42860677e-6f;
    vec series = r * (1.0f / 720) + 1.0f / 120;
    series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
    vec power = (vec)(((ivec)shifted + 127) << 23);
    return (vec)(~(x < -60.0f) & (ivec)(series * power));
}

#ifndef BF16
typedef float element;
INLINE vec load_whole(const element *from) { return *(const vec *)from; }
INLINE void store_whole(element *to, vec x) { *(vec *)to = x; }
#elif defined(__AVX512BF16__)
typedef uint16_t element;
INLINE vec load_whole(const element *from) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)from)), 16);
}
INLINE void store_whole(element *to, vec x) {
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(x));
}
#else
typedef uint16_t element;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
INLINE vec load_whole(const element *from) {
    return (vec)(__builtin_convertvector(*(const halves *)from, words) << 16);
}
INLINE void store_whole(element *to, vec x) {
    words bits = (words)x, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
    words rounded = (words)pick(x == x, (vec)nearest_even, splat(NAN));
    *(halves *)to = __builtin_convertvector(rounded >> 16, halves);
}
#endif

/* A row's last vector may be short: `n` elements remain, and the other lanes read as 0. */
INLINE vec load(const element *from, idx n) {
    if (__builtin_expect(n >= LANES, 1)) return load_whole(from);
    element padded[LANES] = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) if (lane < n) padded[lane] = from[lane];
    return load_whole(padded);
}

INLINE void store(element *to, vec x, idx n) {
    if (__builtin_expect(n >= LANES, 1)) return store_whole(to, x);
    element padded[LANES];
    store_whole(padded, x);
    UNROLLED for (int lane = 0; lane < LANES; lane++) if (lane < n) to[lane] = padded[lane];
}

/* A vector of a float array that is padded to whole vectors. */
#define AT(floats, start) (*(vec *)((floats) + (start)))
#define EACH_VECTOR(start, n) for (idx start = 0; start < (n); start += LANES)

/* Transposes LANES by LANES floats, by interleaving the block's halves log2(LANES) times. */
INLINE void transpose_block(const float *from, idx from_stride, float *to, idx to_stride) {
    ivec low = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES, high = low + LANES / 2;
    vec block[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) block[i] = AT(from, i * from_stride);
    UNROLLED for (int turn = 1; turn < LANES; turn *= 2) {
        UNROLLED for (int i = 0; i < LANES; i++)
            next[i] = __builtin_shuffle(block[i / 2], block[(i + LANES) / 2], i % 2 ? high : low);
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) AT(to, i * to_stride) = block[i];
}

/* Dropout, as in seqtrain.ops.dropout. `pattern` is 1 where kept and 0 where dropped. */
#define PATTERN_MASK ((1 << 17) - 1)
#define HEAD_STRIDE 7919
INLINE vec kept(const element *pattern, idx offset) {
    return load_whole(pattern + (offset & PATTERN_MASK));
}
