/* A search's matrix products in fp32, from a weight that was packed into panels beforehand. */
#include "vectors.h"
#ifndef BF16

#define PANEL 32
/* With two vectors a row, the sums take 12 of AVX2's 16 registers. */
#define TILE_ROWS 6

/* Computes up to TILE_ROWS by 2 * LANES results. A short tile repeats its last row. */
INLINE void product_tile(const float *x, const float *weight, const float *bias, float *out,
                         idx rows, idx columns, idx depth, idx outputs) {
    const float *in[TILE_ROWS];
    vec left[TILE_ROWS], right[TILE_ROWS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        in[r] = x + least(r, rows - 1) * depth;
        left[r] = AT(bias, 0), right[r] = AT(bias, LANES);
    }
    for (idx k = 0; k < depth; k++) {
        vec a = AT(weight, k * PANEL), b = AT(weight, k * PANEL + LANES);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++)
            left[r] += in[r][k] * a, right[r] += in[r][k] * b;
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        if (r < rows) {
            store(out + r * outputs, left[r], columns);
            store(out + r * outputs + LANES, right[r], columns - LANES);
        }
}

/* `x` [rows, depth] -> `out` [rows, outputs]. `weight` is [panels, depth, PANEL], and `bias`
   [panels, PANEL]. */
void project(const float *x, const float *weight, const float *bias, float *out, idx rows,
             idx depth, idx outputs, idx threads) {
#pragma omp parallel for num_threads(threads)
    for (idx column = 0; column < outputs; column += 2 * LANES) {
        const float *own = weight + column / PANEL * PANEL * depth + column % PANEL;
        for (idx row = 0; row < rows; row += TILE_ROWS)
            product_tile(x + row * depth, own, bias + column, out + row * outputs + column,
                         rows - row, outputs - column, depth, outputs);
    }
}
#endif
