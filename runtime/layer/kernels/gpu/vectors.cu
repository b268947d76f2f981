// Arithmetic on vectors of one value a channel. protocol.py defines it; vectors.wgsl is its twin.

// The order of `Parameters`, and where `update` finds its other vectors.
enum { GAMMA, BETA, MEAN, VARIANCE, GAMMA_FIRST, GAMMA_SECOND, BETA_FIRST, BETA_SECOND, COUNTERS };
enum { NEW = 9, BATCH_MEAN = 18, BATCH_VARIANCE, SUM_GAMMA, SUM_BETA };

struct Decay {
    float keep, rest, logarithm;
};

struct Arguments {
    const void* tensors[3];
    float* vector[22];
    unsigned channels, has_batch, has_sums, debiased, adam;
    float keep, share, correction, learning_rate, weight_decay, clipping, epsilon;
    Decay first, second;
};

KERNEL add(Arguments p) {
    unsigned c = blockIdx.x * THREADS + threadIdx.x;
    if (c < p.channels) p.vector[2][c] = p.vector[0][c] + p.vector[1][c];
}

// The vectors are three pairs of mean and variance: two sets, and both together.
KERNEL pool(Arguments p) {
    unsigned c = blockIdx.x * THREADS + threadIdx.x;
    if (c >= p.channels) return;
    float gap = p.vector[2][c] - p.vector[0][c];
    float within = p.keep * p.vector[1][c] + p.share * p.vector[3][c];
    p.vector[4][c] = p.vector[0][c] + p.share * gap;
    p.vector[5][c] = within + p.share * p.keep * gap * gap;
}

__device__ inline bool is_finite(float value) { return fabsf(value) <= 3.402823466e38f; }

__device__ inline void descend(
    const Arguments& p, float rate, float g, float& weight, float& first, float& second
) {
    if (p.clipping > 0.0f) g = g > p.clipping ? p.clipping : g < -p.clipping ? -p.clipping : g;
    g += p.weight_decay * weight;
    if (p.adam) {
        first = p.first.keep * first + p.first.rest * g;
        second = p.second.keep * second + p.second.rest * g * g;
        weight -= rate * first / (sqrtf(second) + p.epsilon);
    } else {
        first = p.first.keep * first + rate * g;
        weight -= first;
    }
}

KERNEL update(Arguments p) {
    const float* counters = p.vector[COUNTERS];
    float steps = counters[0] + p.has_sums;
    float mass = p.has_batch ? p.keep * counters[2] + 1.0f : counters[2];
    float share = p.debiased ? 1.0f / mass : p.share, keep = p.debiased ? 1.0f - share : p.keep;
    float rate = p.learning_rate;
    if (p.adam)
        rate *= sqrtf(-expm1f(steps * p.second.logarithm)) / -expm1f(steps * p.first.logarithm);

    bool sound = true;
    for (unsigned c = threadIdx.x; c < p.channels; c += THREADS) {
        float v[COUNTERS];
#pragma unroll
        for (int i = 0; i < COUNTERS; ++i) v[i] = p.vector[i][c];
        if (p.has_batch) {
            v[MEAN] = keep * v[MEAN] + share * p.vector[BATCH_MEAN][c];
            v[VARIANCE] = keep * v[VARIANCE] + share * p.correction * p.vector[BATCH_VARIANCE][c];
        }
        if (p.has_sums) {
            float by_gamma = p.vector[SUM_GAMMA][c], by_beta = p.vector[SUM_BETA][c];
            sound = sound && is_finite(by_gamma) && is_finite(by_beta);
            descend(p, rate, by_gamma, v[GAMMA], v[GAMMA_FIRST], v[GAMMA_SECOND]);
            descend(p, rate, by_beta, v[BETA], v[BETA_FIRST], v[BETA_SECOND]);
        }
#pragma unroll
        for (int i = 0; i < COUNTERS; ++i) {
            sound = sound && is_finite(v[i]);
            p.vector[NEW + i][c] = v[i];
        }
    }

    bool skipped = __syncthreads_or(!sound);
    for (unsigned c = threadIdx.x; skipped && c < p.channels; c += THREADS) {
#pragma unroll
        for (int i = 0; i < COUNTERS; ++i) p.vector[NEW + i][c] = p.vector[i][c];
    }
    if (threadIdx.x == 0) {
        p.vector[NEW + COUNTERS][0] = skipped ? counters[0] : steps;
        p.vector[NEW + COUNTERS][1] = counters[1] + skipped;
        p.vector[NEW + COUNTERS][2] = skipped ? counters[2] : mass;
    }
}
