/* Computes label-smoothed cross-entropy and its gradient, one cached row at a time. */
#include "vectors.h"

typedef struct {
    float loss, nll;
    float to_probability; /* the factor that turns the exponentials into probabilities */
} Softmax;

INLINE Softmax softmax(const element *logits, idx size, idx label, float on_label, float spread,
                       float *exponentials) {
    idx whole = size / LANES * LANES, rest = size - whole;
    vec last = load(logits + whole, rest), top = head_of(last, rest, -INFINITY);
    EACH_VECTOR(i, whole) top = larger(top, load_whole(logits + i));
    top = lane_max(top);

    vec shifted_sum = head_of(last - top, rest, 0);
    vec sum = AT(exponentials, whole) = head_of(exponential(shifted_sum), rest, 0);
    EACH_VECTOR(i, whole) {
        vec shifted = load_whole(logits + i) - top;
        shifted_sum += shifted;
        sum += AT(exponentials, i) = exponential(shifted);
    }
    float total = lane_sum(sum)[0], log_total = logf(total);
    float nll = log_total - (load(logits + label, 1)[0] - top[0]);
    float all_nlls = size * log_total - lane_sum(shifted_sum)[0];
    return (Softmax){spread ? on_label * nll + spread * all_nlls : nll, nll, 1 / total};
}

/* Given `weights`, the gradient replaces `logits` [rows, size]. `results` is [2, rows]: losses and
   NLLs. `scratch` has `stride` floats for each thread. */
void softmax_loss(element *logits, const int64_t *labels, const float *weights, float *results,
                  float *scratch, idx stride, idx rows, idx size, double smoothing, idx threads) {
    float spread = smoothing / (size - 1), on_label = 1 - smoothing - spread;
#pragma omp parallel for num_threads(threads)
    for (idx row = 0; row < rows; row++) {
        element *x = logits + row * size;
        float *p = scratch + omp_get_thread_num() * stride;
        Softmax s = softmax(x, size, labels[row], on_label, spread, p);
        results[row] = s.loss, results[rows + row] = s.nll;
        if (!weights) continue;
        p[labels[row]] -= on_label / s.to_probability;
        float gain = s.to_probability * weights[row], shift = spread * weights[row];
        EACH_VECTOR(i, size) store(x + i, AT(p, i) * gain - shift, size - i);
    }
}

/* Computes Ops.rdrop_loss. `logits` is [2, rows, size], and `results` [3, rows]. */
void rdrop_loss(element *logits, const int64_t *labels, const float *weights, float *results,
               float *scratch, idx stride, idx rows, idx size, double smoothing, double alpha,
               idx threads) {
    float spread = smoothing / (size - 1), on_label = 1 - smoothing - spread, pull = alpha / 2;
#pragma omp parallel for num_threads(threads)
    for (idx row = 0; row < rows; row++) {
        element *a = logits + row * size, *b = a + rows * size;
        float *p = scratch + omp_get_thread_num() * stride, *q = p + stride / 2;
        idx label = labels[row];
        Softmax first = softmax(a, size, label, on_label, spread, p);
        Softmax second = softmax(b, size, label, on_label, spread, q);

        vec under_p = {0}, under_q = {0};
        EACH_VECTOR(i, size) {
            vec gap = load(a + i, size - i) - load(b + i, size - i);
            under_p += AT(p, i) * gap, under_q += AT(q, i) * gap;
        }
        under_p = lane_sum(under_p) * first.to_probability;
        under_q = lane_sum(under_q) * second.to_probability;
        results[row] = (first.loss + second.loss) / 2;
        results[rows + row] = (first.nll + second.nll) / 2;
        results[2 * rows + row] = pull / 2 * (under_p[0] - under_q[0]);

        float weight = weights[row] / 2;
        EACH_VECTOR(i, size) {
            vec gap = load(a + i, size - i) - load(b + i, size - i);
            vec ps = AT(p, i) * first.to_probability, qs = AT(q, i) * second.to_probability;
            vec target = pick(lane_numbers() == (int32_t)(label - i), splat(on_label + spread),
                              splat(spread));
            vec apart = ps - qs;
            store(a + i, (ps - target + pull * (ps * (gap - under_p) + apart)) * weight, size - i);
            store(b + i, (qs - target - pull * (qs * (gap - under_q) + apart)) * weight, size - i);
        }
    }
}
