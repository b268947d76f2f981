// The norm's passes over a tensor. plan.py explains packs, tiles, chunks and rounds, and
// tiles.wgsl is the same design. Sums are joined in a fixed order, so results never vary.
//
// `out` may be x or dy: a thread writes only packs that it has read, and that no other reads.

typedef $stored Stored;
constexpr int WIDTH = $width;
constexpr bool GROUPED = $grouped;  // Whether a tile has more than one channel.
constexpr bool SLOPED = $sloped;    // Whether the slopes get a gradient.

constexpr int LANES = GROUPED ? WIDTH : 1;  // The channels that a thread keeps track of.
constexpr int PAIRS = LANES > 1 ? 2 : 4;    // Of x and dy in flight; more would spill registers.

struct alignas(sizeof(Stored) * WIDTH) Pack {
    Stored lane[WIDTH];
};

// Moments: count, mean, squared deviations. Gradients: the sums for gamma, beta and the slope.
struct Triple {
    float a, b, c;
};

struct Arguments {
    const Pack *x, *dy;
    Pack* out;
    const float *gamma, *beta, *a;
    float *mean, *variance, *sum_gamma, *sum_beta, *sum_slope;
    Triple* partials;
    unsigned channels, first_channel, inner, rows, row_stride, group, rounds, first_chunk, chunks;
    unsigned add;
    float epsilon, b, c, count;
};

// One thread's share of one chunk. Positions are in packs.
struct Walk {
    unsigned channel, channels, chunk, span, step, first, rounds, start, skip, inner;

    __device__ Walk(const Arguments& p, unsigned block) {
        unsigned tiles = (p.channels + p.group - 1) / p.group, before = block % tiles * p.group;
        channel = p.first_channel + before;
        channels = smaller(p.group, p.channels - before);
        chunk = block / tiles;
        inner = p.inner;
        span = channels * inner / WIDTH;
        step = GROUPED ? THREADS / span * span : THREADS;
        first = chunk * p.rounds * step + threadIdx.x;
        unsigned packs = p.rows * span;
        bool idle = threadIdx.x >= step || first >= packs;
        rounds = idle ? 0 : smaller(p.rounds, (packs - first + step - 1) / step);
        start = before * inner / WIDTH;
        skip = p.row_stride - span;
    }

    __device__ unsigned at(unsigned round) const {
        unsigned index = first + round * step;
        unsigned row = GROUPED ? first / span + round * (step / span) : index / span;
        return start + index + row * skip;
    }

    // Which of the tile's channels this lane of the thread's packs holds.
    __device__ unsigned channel_of(int lane) const {
        return GROUPED ? (threadIdx.x % span * WIDTH + lane) / inner : 0;
    }
};

// Calls visit(position, pack of x, pack of dy) for each round from `done` on. Going BACK, a second
// pass starts with what the first left in the cache. The loop has no branch, since the compiler
// would move loads behind one; the rounds that are left over go one at a time.
template <bool BACK, bool WITH_DY, int IN_FLIGHT, class Visit>
__device__ inline void each_pack(
    const Arguments& p, const Walk& walk, Visit visit, unsigned done = 0
) {
#pragma unroll 1
    for (; done + IN_FLIGHT <= walk.rounds; done += IN_FLIGHT) {
        unsigned at[IN_FLIGHT];
        Pack x[IN_FLIGHT], dy[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            at[i] = walk.at(BACK ? walk.rounds - 1 - done - i : done + i);
            x[i] = p.x[at[i]];
            if (WITH_DY) dy[i] = p.dy[at[i]];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) visit(at[i], x[i], WITH_DY ? dy[i] : x[i]);
    }
    if constexpr (IN_FLIGHT > 1) each_pack<BACK, WITH_DY, 1>(p, walk, visit, done);
}

// ---- Joining the sums of a block's threads

__shared__ Triple cells[THREADS * LANES];

template <bool MOMENTS>
__device__ inline Triple join(Triple first, Triple second) {
    if (!MOMENTS) return {first.a + second.a, first.b + second.b, first.c + second.c};
    if (second.a == 0.0f) return first;
    if (first.a == 0.0f) return second;
    float count = first.a + second.a, gap = second.b - first.b, move = gap * (second.a / count);
    return {count, first.b + move, first.c + second.c + gap * move * first.a};
}

// How many threads work on each channel of a group: a power of two.
__device__ inline unsigned team_size(unsigned group) {
    unsigned team = THREADS;
    while (team * group > THREADS) team /= 2;
    return team;
}

// Leaves each team's total in the cell of its first thread, for all to read.
template <bool MOMENTS>
__device__ inline void join_team(Triple mine, unsigned team) {
    cells[threadIdx.x] = mine;
    __syncthreads();
    for (unsigned half = team / 2; half > 0; half /= 2) {
        if ((threadIdx.x & (team - 1)) < half)
            cells[threadIdx.x] = mine = join<MOMENTS>(mine, cells[threadIdx.x + half]);
        __syncthreads();
    }
}

template <bool MOMENTS>
__device__ inline void publish(const Arguments& p, unsigned channel, Triple total) {
    if (MOMENTS) {
        p.mean[channel] = total.b;
        p.variance[channel] = total.c / total.a;
    } else {
        p.sum_gamma[channel] = total.a;
        p.sum_beta[channel] = total.b;
        if (p.sum_slope) p.sum_slope[channel] = total.c;
    }
}

// Turns each lane's sums into the block's total for that lane's channel, and stores the totals.
template <bool MOMENTS>
__device__ inline void join_block(const Arguments& p, const Walk& walk, Triple (&sums)[LANES]) {
    unsigned team = GROUPED ? team_size(p.group) : THREADS;
    unsigned mine = threadIdx.x / team, member = threadIdx.x & (team - 1);
    Triple total = sums[0];
    if (GROUPED) {
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) cells[threadIdx.x * LANES + lane] = sums[lane];
        __syncthreads();
        total = {0.0f, 0.0f, 0.0f};
        unsigned entries = mine < walk.channels ? walk.step / walk.span * p.inner : 0;
        for (unsigned entry = member; entry < entries; entry += team) {
            unsigned cell = entry / p.inner * walk.span * WIDTH + mine * p.inner + entry % p.inner;
            total = join<MOMENTS>(total, cells[cell]);
        }
        __syncthreads();
    }
    join_team<MOMENTS>(total, team);
    if (member == 0 && mine < walk.channels) {
        unsigned channel = walk.channel + mine;
        if (p.chunks == 1)
            publish<MOMENTS>(p, channel, cells[threadIdx.x]);
        else
            p.partials[channel * p.chunks + p.first_chunk + walk.chunk] = cells[threadIdx.x];
    }
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) sums[lane] = cells[walk.channel_of(lane) * team];
}

template <bool MOMENTS>
__device__ inline void merge_chunks(const Arguments& p) {
    unsigned team = THREADS / p.group, member = threadIdx.x % team;
    unsigned channel = blockIdx.x * p.group + threadIdx.x / team;
    Triple total = {0.0f, 0.0f, 0.0f};
    if (channel < p.channels)
        for (unsigned chunk = member; chunk < p.chunks; chunk += team)
            total = join<MOMENTS>(total, p.partials[channel * p.chunks + chunk]);
    join_team<MOMENTS>(total, team);
    if (member == 0 && channel < p.channels) publish<MOMENTS>(p, channel, cells[threadIdx.x]);
}

// ---- The passes

// z = (x - mean) * scale + beta. The mean is taken off first, since it may dwarf the deviation.
struct Channel {
    float mean, inverse_deviation, scale, beta, a;
};

__device__ inline Channel channel_with(const Arguments& p, unsigned c, float mean, float variance) {
    float inverse_deviation = rsqrtf(variance + p.epsilon);
    return {mean, inverse_deviation, p.gamma[c] * inverse_deviation, p.beta[c], p.a[c]};
}

__device__ inline void load_channels(const Arguments& p, const Walk& walk, Channel (&all)[LANES]) {
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        unsigned c = walk.channel + walk.channel_of(lane);
        all[lane] = channel_with(p, c, p.mean[c], p.variance[c]);
    }
}

// One pass, and stable: each lane sums its values' distances from its own first value.
__device__ inline void sum_moments(const Arguments& p, const Walk& walk, Triple (&moments)[LANES]) {
    float pivot[LANES] = {}, sum[LANES] = {}, squares[LANES] = {};
    bool started = false;
    each_pack<false, false, 4>(p, walk, [&](unsigned, const Pack& x, const Pack&) {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            if (!started && i < LANES) pivot[i % LANES] = widen(x.lane[i]);
            float distance = widen(x.lane[i]) - pivot[i % LANES];
            sum[i % LANES] += distance;
            squares[i % LANES] += distance * distance;
        }
        started = true;
    });
    float count = walk.rounds * (WIDTH / LANES);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        float shift = started ? sum[lane] / count : 0.0f;
        float spread = squares[lane] - sum[lane] * shift;
        moments[lane] = {count, pivot[lane] + shift, spread < 0.0f ? 0.0f : spread};
    }
    join_block<true>(p, walk, moments);
}

__device__ inline void write_y(const Arguments& p, const Walk& walk, const Channel (&all)[LANES]) {
    each_pack<true, false, 4>(p, walk, [&](unsigned at, const Pack& x, const Pack&) {
        Pack y;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            const Channel& c = all[i % LANES];
            float z = fmaf(widen(x.lane[i]) - c.mean, c.scale, c.beta);
            narrow(y.lane[i], neuron(z, c.a, p.b, p.c));
        }
        p.out[at] = y;
    });
}

// SUM fills `sums`. WRITE stores dx: with SUM for fixed statistics, else from the given `sums`.
template <bool SUM, bool WRITE>
__device__ inline void gradients(
    const Arguments& p, const Walk& walk, const Channel (&all)[LANES], Triple (&sums)[LANES]
) {
    float by_mean[LANES], by_variance[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        if (SUM) sums[lane] = {0.0f, 0.0f, 0.0f};
        by_mean[lane] = sums[lane].b / p.count;
        by_variance[lane] = sums[lane].a / p.count * all[lane].inverse_deviation;
    }
    each_pack<!SUM, true, PAIRS>(p, walk, [&](unsigned at, const Pack& x, const Pack& dy) {
        Pack dx = {};
        if (WRITE && p.add) dx = p.out[at];
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            const Channel& c = all[i % LANES];
            float centred = widen(x.lane[i]) - c.mean, z = fmaf(centred, c.scale, c.beta);
            float g = widen(dy.lane[i]) * derivative(z, c.a, p.b, p.c);
            if (SUM) {
                sums[i % LANES].a += g * centred;
                sums[i % LANES].b += g;
                if (SLOPED) sums[i % LANES].c += widen(dy.lane[i]) * slope_derivative(z);
            } else {
                g = g - by_mean[i % LANES] - centred * by_variance[i % LANES];
            }
            if (WRITE) narrow(dx.lane[i], widen(dx.lane[i]) + c.scale * g);
        }
        if (WRITE) p.out[at] = dx;
    });
    if (SUM) {
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) sums[lane].a *= all[lane].inverse_deviation;
        join_block<false>(p, walk, sums);
    }
}

// ---- Kernels. `forward` and `backward` need a plan of one chunk.

KERNEL statistics(Arguments p) {
    Triple moments[LANES];
    sum_moments(p, Walk(p, blockIdx.x), moments);
}

KERNEL merge_statistics(Arguments p) { merge_chunks<true>(p); }

KERNEL normalise(Arguments p) {
    Walk walk(p, gridDim.x - 1 - blockIdx.x);
    Channel all[LANES];
    load_channels(p, walk, all);
    write_y(p, walk, all);
}

KERNEL forward(Arguments p) {
    Walk walk(p, blockIdx.x);
    Triple moments[LANES];
    sum_moments(p, walk, moments);
    Channel all[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        Triple m = moments[lane];
        all[lane] = channel_with(p, walk.channel + walk.channel_of(lane), m.b, m.c / m.a);
    }
    write_y(p, walk, all);
}

template <bool WRITE_AT_ONCE, bool WRITE_AFTER>
__device__ inline void sum_gradients(const Arguments& p) {
    Walk walk(p, blockIdx.x);
    Channel all[LANES];
    Triple sums[LANES];
    load_channels(p, walk, all);
    gradients<true, WRITE_AT_ONCE>(p, walk, all, sums);
    if (WRITE_AFTER) gradients<false, true>(p, walk, all, sums);
}

KERNEL gradient_sums(Arguments p) { sum_gradients<false, false>(p); }

KERNEL backward_fixed(Arguments p) { sum_gradients<true, false>(p); }

KERNEL backward(Arguments p) { sum_gradients<false, true>(p); }

KERNEL merge_sums(Arguments p) { merge_chunks<false>(p); }

KERNEL input_gradient(Arguments p) {
    Walk walk(p, gridDim.x - 1 - blockIdx.x);
    Channel all[LANES];
    Triple sums[LANES];
    load_channels(p, walk, all);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        unsigned c = walk.channel + walk.channel_of(lane);
        sums[lane] = {p.sum_gamma[c], p.sum_beta[c], 0.0f};
    }
    gradients<false, true>(p, walk, all, sums);
}
