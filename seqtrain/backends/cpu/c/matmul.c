/* An fp32 matrix product in the manner of Goto and van de Geijn (2008): a block of the right
   operand stays in the L2 cache, a strip of the left one in L1, and their product in registers. */
#include "vectors.h"
#ifndef BF16

#define STRIP 6           /* rows of the result that are in registers */
#define PANEL (2 * LANES) /* and its columns */
#define DEPTH 256
#define BLOCK_FLOATS 49152

typedef struct { /* one of the strides is 1 */
    const float *data;
    idx row_stride, column_stride;
} Matrix;

INLINE Matrix from(Matrix m, idx row, idx column) {
    m.data += row * m.row_stride + column * m.column_stride;
    return m;
}

/* [depth, columns] -> panels [depth, PANEL], one after the other, the last padded with zeros */
static void pack_panels(Matrix m, idx depth, idx columns, float *to) {
    idx whole = columns / PANEL * PANEL, done = depth;
    if (m.column_stride == 1) {
        for (idx k = 0; k < depth; k++)
            for (idx n = 0; n < whole; n += PANEL)
                UNROLLED for (int i = 0; i < PANEL; i += LANES)
                    AT(to, n * depth + k * PANEL + i) = AT(m.data, k * m.row_stride + n + i);
    } else {
        done = depth / LANES * LANES;
        EACH_VECTOR(n, whole) EACH_VECTOR(k, done)
            transpose_block(from(m, k, n).data, m.column_stride,
                            to + n / PANEL * PANEL * depth + k * PANEL + n % PANEL, PANEL);
    }
    for (idx n = done < depth ? 0 : whole; n < round_up(columns, PANEL); n++)
        for (idx k = n < whole ? done : 0; k < depth; k++)
            to[n / PANEL * PANEL * depth + k * PANEL + n % PANEL] =
                n < columns ? *from(m, k, n).data : 0;
}

/* out [STRIP, PANEL] = start + strip [STRIP, depth] times panel. `start` may be null or `out`.
   Inlined, it would lose its registers to the caller. */
__attribute__((noinline)) static void multiply_tile(const Matrix *strip, const float *panel,
                                                    idx depth, const float *start,
                                                    idx start_stride, float *out, idx out_stride) {
    vec sums[STRIP][2] = {0};
    UNROLLED for (int i = 0; i < STRIP; i++) __builtin_prefetch(out + i * out_stride + PANEL - 1, 1);
    const float *column = strip->data, *end = panel + depth * PANEL;
    do {
        vec first = AT(panel, 0), second = AT(panel, LANES);
        UNROLLED for (int i = 0; i < STRIP; i++) {
            float factor = column[i * strip->row_stride];
            sums[i][0] += factor * first, sums[i][1] += factor * second;
        }
        column += strip->column_stride;
    } while ((panel += PANEL) < end);
    UNROLLED for (int i = 0; i < STRIP; i++) UNROLLED for (int j = 0; j < 2; j++) {
        if (start) sums[i][j] += AT(start, i * start_stride + j * LANES);
        AT(out, i * out_stride + j * LANES) = sums[i][j];
    }
}

static void multiply_strip(Matrix strip, const float *panels, idx depth, const float *start,
                           idx start_stride, float *out, idx out_stride, idx rows, idx columns) {
    /* A strip whose rows are not contiguous would miss the cache, and a short one overrun. */
    float copy[DEPTH * STRIP], edge[STRIP][PANEL];
    if (rows < STRIP)
        for (idx at = 0; at < depth * STRIP; at++)
            copy[at] = at % STRIP < rows ? *from(strip, at % STRIP, at / STRIP).data : 0;
    else if (strip.column_stride != 1)
        for (idx k = 0; k < depth; k++)
            memcpy(copy + k * STRIP, from(strip, 0, k).data, STRIP * sizeof(float));
    if (rows < STRIP || strip.column_stride != 1) strip = (Matrix){copy, 1, STRIP};

    idx n = 0;
    for (; rows == STRIP && n + PANEL <= columns; n += PANEL)
        multiply_tile(&strip, panels + n * depth, depth, start ? start + n : 0, start_stride,
                      out + n, out_stride);
    for (; n < columns; n += PANEL) {
        multiply_tile(&strip, panels + n * depth, depth, 0, 0, edge[0], PANEL);
        for (idx i = 0; i < rows; i++) EACH_VECTOR(j, least(PANEL, columns - n)) {
            vec sum = AT(edge[i], j);
            if (start) sum += load(start + i * start_stride + n + j, columns - n - j);
            store(out + i * out_stride + n + j, sum, columns - n - j);
        }
    }
}

static void multiply(Matrix left, Matrix right, const float *start, idx start_stride, float *out,
                     idx out_stride, idx rows, idx depth, idx columns) {
    float panels[BLOCK_FLOATS] __attribute__((aligned(64)));
    idx deepest = least(depth, DEPTH), widest = BLOCK_FLOATS / deepest / PANEL * PANEL;
    idx blocks = (columns + widest - 1) / widest;
    widest = round_up((columns + blocks - 1) / blocks, PANEL);
    for (idx k = 0; k < depth; k += deepest, start = out, start_stride = out_stride)
        for (idx n = 0; n < columns; n += widest) {
            idx deep = least(deepest, depth - k), wide = least(widest, columns - n);
            pack_panels(from(right, k, n), deep, wide, panels);
            for (idx m = 0; m < rows; m += STRIP)
                multiply_strip(from(left, m, k), panels, deep,
                               start ? start + m * start_stride + n : 0, start_stride,
                               out + m * out_stride + n, out_stride, least(STRIP, rows - m), wide);
        }
}

/* out [rows, columns] = start + left times right. `start` is null, `out`, or with a stride of 0 a
   bias. The threads share out the longer side, so their number does not change the result. */
void matmul(const Matrix *left, const Matrix *right, const float *start, idx start_stride,
            float *out, idx rows, idx depth, idx columns, idx threads) {
    int by_rows = rows > columns;
    idx length = by_rows ? rows : columns;
    idx share = round_up((length + threads - 1) / threads, by_rows ? STRIP : PANEL);
#pragma omp parallel for num_threads(threads)
    for (idx first = 0; first < length; first += share) {
        idx m = by_rows ? first : 0, n = by_rows ? 0 : first, own = least(share, length - first);
        multiply(from(*left, m, 0), from(*right, 0, n), start ? start + m * start_stride + n : 0,
                 start_stride, out + m * columns + n, columns, by_rows ? own : rows, depth,
                 by_rows ? columns : own);
    }
}
#endif
