// Arithmetic on vectors of one value a channel. protocol.py defines it; vectors.cu is its twin.

// The order of `Parameters`, and where `update` finds its other vectors.
const GAMMA = 0u;
const BETA = 1u;
const MEAN = 2u;
const VARIANCE = 3u;
const GAMMA_FIRST = 4u;  // Each second moment follows its first.
const BETA_FIRST = 6u;
const COUNTERS = 8u;
const NEW = 9u;
const BATCH_MEAN = 18u;
const BATCH_VARIANCE = 19u;
const SUM_GAMMA = 20u;
const SUM_BETA = 21u;

struct Arguments {
    addresses: array<vec4u, 6>,  // Of three tensors, unused here, and all vectors but the last.
    last_address: u32,
    channels: u32, has_batch: u32, has_sums: u32, debiased: u32, adam: u32,
    keep: f32, share: f32, correction: f32,
    learning_rate: f32, weight_decay: f32, clipping: f32, epsilon: f32,
    first_keep: f32, first_rest: f32, first_logarithm: f32,
    second_keep: f32, second_rest: f32, second_logarithm: f32,
}

fn address_of(vector: u32) -> u32 {
    if vector == SUM_BETA { return p.last_address; }
    return p.addresses[(vector + 3u) / 4u][(vector + 3u) % 4u];
}

fn value(vector: u32, c: u32) -> f32 { return fetch(address_of(vector), c); }

@compute @workgroup_size(THREADS)
fn add(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let c = block_of(id) * THREADS + thread;
    if c < p.channels { put(address_of(2u), c, value(0u, c) + value(1u, c)); }
}

// The vectors are three pairs of mean and variance: two sets, and both together.
@compute @workgroup_size(THREADS)
fn pool(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let c = block_of(id) * THREADS + thread;
    if c >= p.channels { return; }
    let gap = value(2u, c) - value(0u, c);
    let within = p.keep * value(1u, c) + p.share * value(3u, c);
    put(address_of(4u), c, value(0u, c) + p.share * gap);
    put(address_of(5u), c, within + p.share * p.keep * gap * gap);
}

var<workgroup> unsound: atomic<u32>;

fn require_finite(x: f32) {
    if !is_finite(x) { atomicStore(&unsound, 1u); }
}

fn renew(vector: u32, c: u32, x: f32) { put(address_of(NEW + vector), c, x); }

fn keep_old(c: u32) {
    for (var vector = 0u; vector < COUNTERS; vector++) { renew(vector, c, value(vector, c)); }
}

fn descend(weight: u32, moment: u32, c: u32, gradient: f32, rate: f32) {
    require_finite(gradient);
    let w = value(weight, c);
    let clipped = select(gradient, clamp(gradient, -p.clipping, p.clipping), p.clipping > 0.0);
    let g = clipped + p.weight_decay * w;
    let adam = p.adam != 0u;
    let first = p.first_keep * value(moment, c) + select(rate, p.first_rest, adam) * g;
    renew(moment, c, first);
    if adam {
        let second = p.second_keep * value(moment + 1u, c) + p.second_rest * g * g;
        renew(moment + 1u, c, second);
        renew(weight, c, w - rate * first / (sqrt(second) + p.epsilon));
    } else {
        renew(weight, c, w - first);
    }
}

@compute @workgroup_size(THREADS)
fn update(@builtin(local_invocation_index) thread: u32) {
    let before = vec3f(value(COUNTERS, 0u), value(COUNTERS, 1u), value(COUNTERS, 2u));
    let steps = before.x + f32(p.has_sums);
    let mass = select(before.z, p.keep * before.z + 1.0, p.has_batch != 0u);
    let share = select(p.share, 1.0 / mass, p.debiased != 0u);
    let keep = select(p.keep, 1.0 - share, p.debiased != 0u);
    var rate = p.learning_rate;
    if p.adam != 0u {
        rate *= sqrt(-nf_expm1(steps * p.second_logarithm)) / -nf_expm1(steps * p.first_logarithm);
    }

    if thread == 0u { atomicStore(&unsound, 0u); }  // Not every driver clears it.
    workgroupBarrier();
    for (var c = thread; c < p.channels; c += THREADS) {
        keep_old(c);
        if p.has_batch != 0u {
            let variance = p.correction * value(BATCH_VARIANCE, c);
            renew(MEAN, c, keep * value(MEAN, c) + share * value(BATCH_MEAN, c));
            renew(VARIANCE, c, keep * value(VARIANCE, c) + share * variance);
        }
        if p.has_sums != 0u {
            descend(GAMMA, GAMMA_FIRST, c, value(SUM_GAMMA, c), rate);
            descend(BETA, BETA_FIRST, c, value(SUM_BETA, c), rate);
        }
        for (var vector = 0u; vector < COUNTERS; vector++) {
            require_finite(value(NEW + vector, c));
        }
    }

    workgroupBarrier();
    let skipped = atomicLoad(&unsound) != 0u;
    for (var c = thread; skipped && c < p.channels; c += THREADS) { keep_old(c); }
    if thread < 3u {
        let after = select(vec3f(steps, before.y, mass), before + vec3f(0.0, 1.0, 0.0), skipped);
        renew(COUNTERS, thread, after[thread]);
    }
}
