/* Computes attention one sentence and head at a time. Padding and the other sentences of a packed
   row cost nothing. The backward pass recomputes the weights, which stay in the CPU's cache. */
#include "vectors.h"

#define ROWS_AT_ONCE 8

typedef struct { /* [B, L, H, Dh], whose tokens lie `stride` elements apart */
    element *data;
    idx stride;
} Heads;

typedef struct {
    const int32_t *segments, *first, *stop, *offsets; /* [B, T]; `offsets` is null without dropout */
    const element *pattern;
    float *scratch; /* `scratch_stride` floats for each thread */
    idx scratch_stride, rows, queries, keys, heads, head_width, threads;
    double gain;
} Problem;

typedef struct { /* one sentence and head */
    idx query, queries, key, keys; /* first token's index in the batch, and count */
    idx head, head_width;
    idx width, length; /* `head_width` and `keys`, padded to whole vectors */
    float *free;       /* the unused part of the scratch */
} Tile;

INLINE float *take(Tile *tile, idx rows, idx columns) {
    float *start = tile->free;
    tile->free += round_up(rows, 16) * columns;
    return start;
}

/* Returns [count, width], followed by rows of zeros up to a multiple of 16 */
INLINE float *read_rows(Tile *tile, Heads from, idx first, idx count, float scale) {
    idx size = tile->head_width, width = tile->width;
    float *to = take(tile, count, width);
    const element *row = from.data + first * from.stride + tile->head * size;
    for (idx t = 0; t < count; t++, row += from.stride)
        EACH_VECTOR(i, size) AT(to, t * width + i) = load(row + i, size - i) * scale;
    memset(to + count * width, 0, (round_up(count, 16) - count) * width * sizeof(float));
    return to;
}

INLINE void write_rows(const Tile *tile, const float *from, Heads to, idx first, idx count,
                       float scale) {
    idx size = tile->head_width;
    element *row = to.data + first * to.stride + tile->head * size;
    for (idx t = 0; t < count; t++, row += to.stride)
        EACH_VECTOR(i, size) store(row + i, AT(from, t * tile->width + i) * scale, size - i);
}

static void clear_rows(const Problem *p, Heads of, idx first, idx stop) {
    for (idx t = first; t < stop; t++)
        memset(of.data + t * of.stride, 0, p->heads * p->head_width * sizeof(element));
}

/* [length, width] -> [width, length] */
INLINE float *transposed(Tile *tile, const float *from) {
    idx width = tile->width, length = tile->length;
    float *to = take(tile, width, length);
    EACH_VECTOR(s, length) EACH_VECTOR(d, width)
        transpose_block(from + s * width + d, width, to + d * length + s, length);
    return to;
}

/* left [rows, depth], with these strides, times right [depth, columns] */
INLINE float *product(Tile *tile, const float *left, idx row_stride, idx depth_stride,
                      const float *right, idx rows, idx depth, idx columns) {
    float *out = take(tile, rows, columns);
    for (idx row = 0; row < rows; row += ROWS_AT_ONCE) EACH_VECTOR(column, columns) {
        vec sums[ROWS_AT_ONCE] = {0};
        for (idx k = 0; k < depth; k++) {
            vec factor = AT(right, k * columns + column);
            UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++)
                sums[i] += left[(row + i) * row_stride + k * depth_stride] * factor;
        }
        UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++)
            AT(out, (row + i) * columns + column) = sums[i];
    }
    return out;
}

/* Each query's dot products with `keys` [keys, width] -> [queries, length] */
INLINE float *dots(Tile *tile, const float *queries, const float *keys) {
    return product(tile, queries, tile->width, 1, transposed(tile, keys), tile->queries,
                   tile->head_width, tile->length);
}

/* weights [queries, length] times rows [keys, width] */
INLINE float *mix_keys(Tile *tile, const float *weights, const float *rows) {
    return product(tile, weights, tile->length, 1, rows, tile->queries, tile->keys, tile->width);
}

/* weights [queries, length], transposed, times rows [queries, width] */
INLINE float *mix_queries(Tile *tile, const float *weights, const float *rows) {
    return product(tile, weights, 1, tile->length, rows, tile->keys, tile->queries, tile->width);
}

/* Each stage has its own loop, so that the processor can overlap the work of several rows. */
INLINE void softmax_visible(const Problem *p, const Tile *tile, float *scores) {
    idx length = tile->length;
    for (idx t = 0; t < tile->queries; t++) {
        idx visible = p->stop[tile->query + t] - p->first[tile->query + t];
        float *row = scores + t * length;
        vec top = splat(-INFINITY);
        EACH_VECTOR(s, length)
            top = larger(top, AT(row, s) = head_of(AT(row, s), visible - s, -INFINITY));
        top = lane_max(top);
        EACH_VECTOR(s, length) AT(row, s) -= top;
    }
    EACH_VECTOR(i, tile->queries * length) AT(scores, i) = exponential(AT(scores, i));
    for (float *row = scores; row < scores + tile->queries * length; row += length) {
        vec sum = {0};
        EACH_VECTOR(s, length) sum += AT(row, s);
        vec share = 1 / lane_sum(sum);
        EACH_VECTOR(s, length) AT(row, s) *= share;
    }
}

INLINE void drop(const Problem *p, const Tile *tile, float *weights) {
    for (idx t = 0; p->offsets && t < tile->queries; t++) {
        idx offset = p->offsets[tile->query + t] + tile->head * HEAD_STRIDE;
        EACH_VECTOR(s, tile->length)
            AT(weights, t * tile->length + s) *= kept(p->pattern, offset + s) * (float)p->gain;
    }
}

/* Moves `tile` on to the row's next sentence, if there is one. */
static int next_sentence(const Problem *p, idx row, Tile *tile) {
    idx start = tile->query + tile->queries, end = (row + 1) * p->queries;
    while (start < end && !p->segments[start]) start++;
    if (start == end) return 0;
    idx last = start;
    while (last + 1 < end && p->segments[last + 1] == p->segments[start]) last++;
    tile->query = start, tile->queries = last + 1 - start;
    tile->key = row * p->keys + p->first[start], tile->keys = p->stop[last] - p->first[start];
    tile->length = round_up(tile->keys, LANES);
    return 1;
}

INLINE Tile before_row(const Problem *p, idx row) {
    idx size = p->head_width;
    return (Tile){.query = row * p->queries, .head_width = size, .width = round_up(size, LANES)};
}

void attention(const Problem *p, const Heads *query, const Heads *key, const Heads *value,
               const Heads *out) {
    float scale = 1 / sqrtf(p->head_width);
#pragma omp parallel for num_threads(p->threads)
    for (idx row = 0; row < p->rows; row++) {
        clear_rows(p, *out, row * p->queries, (row + 1) * p->queries);
        Tile tile = before_row(p, row);
        while (next_sentence(p, row, &tile))
            for (tile.head = 0; tile.head < p->heads; tile.head++) {
                tile.free = p->scratch + omp_get_thread_num() * p->scratch_stride;
                float *q = read_rows(&tile, *query, tile.query, tile.queries, scale);
                float *k = read_rows(&tile, *key, tile.key, tile.keys, 1);
                float *v = read_rows(&tile, *value, tile.key, tile.keys, 1);
                float *weights = dots(&tile, q, k);
                softmax_visible(p, &tile, weights);
                drop(p, &tile, weights);
                write_rows(&tile, mix_keys(&tile, weights, v), *out, tile.query, tile.queries, 1);
            }
    }
}

/* Turns the gradient of a softmax's results into the gradient of its scores. */
INLINE void through_softmax(const Tile *tile, const float *weights, float *grad) {
    for (idx at = 0; at < tile->queries * tile->length; at += tile->length) {
        vec mean = {0};
        EACH_VECTOR(s, tile->length) mean += AT(weights, at + s) * AT(grad, at + s);
        mean = lane_sum(mean);
        EACH_VECTOR(s, tile->length)
            AT(grad, at + s) = AT(weights, at + s) * (AT(grad, at + s) - mean);
    }
}

void attention_backward(const Problem *p, const Heads *query, const Heads *key, const Heads *value,
                        const Heads *out_grad, const Heads *query_grad, const Heads *key_grad,
                        const Heads *value_grad) {
    float scale = 1 / sqrtf(p->head_width);
#pragma omp parallel for num_threads(p->threads)
    for (idx row = 0; row < p->rows; row++) {
        clear_rows(p, *query_grad, row * p->queries, (row + 1) * p->queries);
        clear_rows(p, *key_grad, row * p->keys, (row + 1) * p->keys);
        clear_rows(p, *value_grad, row * p->keys, (row + 1) * p->keys);
        Tile tile = before_row(p, row);
        while (next_sentence(p, row, &tile))
            for (tile.head = 0; tile.head < p->heads; tile.head++) {
                tile.free = p->scratch + omp_get_thread_num() * p->scratch_stride;
                float *q = read_rows(&tile, *query, tile.query, tile.queries, scale);
                float *k = read_rows(&tile, *key, tile.key, tile.keys, 1);
                float *v = read_rows(&tile, *value, tile.key, tile.keys, 1);
                float *upstream = read_rows(&tile, *out_grad, tile.query, tile.queries, 1);
                float *weights = dots(&tile, q, k), *grad = dots(&tile, upstream, v);
                softmax_visible(p, &tile, weights);
                drop(p, &tile, grad);
                through_softmax(&tile, weights, grad);
                drop(p, &tile, weights);
                float *dq = mix_keys(&tile, grad, k), *dk = mix_queries(&tile, grad, q);
                float *dv = mix_queries(&tile, weights, upstream);
                write_rows(&tile, dq, *query_grad, tile.query, tile.queries, scale);
                write_rows(&tile, dk, *key_grad, tile.key, tile.keys, 1);
                write_rows(&tile, dv, *value_grad, tile.key, tile.keys, 1);
            }
    }
}
