// The norm's passes over a tensor. plan.py explains packs, tiles, chunks and rounds, and tiles.cu
// is the same design. Sums are joined in a fixed order, so results never vary.
//
// Arithmetic is always on four lanes; with packs of one value only the first is kept.

alias Pack = $pack;
const WIDTH = ${width}u;
const SLOPED = $sloped;  // Whether the slopes get a gradient.

// A buffer cannot be bound for reading and for writing at once: in place, reads go to `out`.
@group(0) @binding(2) var<storage, read> x_in: array<Pack>;
@group(0) @binding(3) var<storage, read> dy_in: array<Pack>;
@group(0) @binding(4) var<storage, read_write> out: array<Pack>;

fn load_x(at: u32) -> vec4f { return $widen($x[p.x + at]); }
fn load_dy(at: u32) -> vec4f { return $widen($dy[p.dy + at]); }
fn load_out(at: u32) -> vec4f { return $widen(out[p.out + at]); }
fn store(at: u32, value: vec4f) { out[p.out + at] = Pack(value$kept); }

fn widen_one(value: $stored) -> vec4f { return vec4f(f32(value)); }

struct Arguments {
    x: u32, dy: u32, out: u32,
    gamma: u32, beta: u32, a: u32, mean: u32, variance: u32,
    sum_gamma: u32, sum_beta: u32, sum_slope: u32, partials: u32,
    channels: u32, first_channel: u32, inner: u32, rows: u32, row_stride: u32, group: u32,
    rounds: u32, first_chunk: u32, chunks: u32,
    add: u32, epsilon: f32, b: f32, c: f32, count: f32,
    blocks: u32,
}

// One thread's share of one chunk. Positions are in packs; `lanes` are channels of the tile.
struct Walk {
    thread: u32, channel: u32, channels: u32, chunk: u32, span: u32, step: u32, first: u32,
    rounds: u32, start: u32, lanes: vec4u,
}

fn walk_of(block: u32, thread: u32) -> Walk {
    let tiles = (p.channels + p.group - 1u) / p.group;
    let before = block % tiles * p.group;
    let channels = min(p.group, p.channels - before);
    let chunk = block / tiles;
    let span = channels * p.inner / WIDTH;
    let step = select(THREADS / span * span, THREADS, p.group == 1u);
    let first = chunk * p.rounds * step + thread;
    let packs = p.rows * span;
    let idle = thread >= step || first >= packs;
    let rounds = select(min(p.rounds, (packs - first + step - 1u) / step), 0u, idle);
    let lanes = (thread % span * WIDTH + vec4u(0u, 1u, 2u, 3u) % WIDTH) / p.inner;
    let start = before * p.inner / WIDTH;
    return Walk(
        thread, p.first_channel + before, channels, chunk, span, step, first, rounds, start, lanes
    );
}

// A round past the last gives the last again, so that loads need no branch. Going back, a second
// pass starts with what the first left in the cache.
fn position(walk: Walk, round: u32, back: bool) -> u32 {
    let last = walk.rounds - 1u;
    let index = walk.first + select(min(round, last), last - min(round, last), back) * walk.step;
    return walk.start + index + index / walk.span * (p.row_stride - walk.span);
}

fn fetch_lanes(address: u32, walk: Walk) -> vec4f {
    let c = walk.channel + walk.lanes;
    return vec4f(
        fetch(address, c.x), fetch(address, c.y), fetch(address, c.z), fetch(address, c.w)
    );
}

// ---- Joining the sums of a block's threads

// Moments: count, mean, squared deviations. Gradients: the sums for gamma, beta and the slope.
struct Triple { a: f32, b: f32, c: f32 }
struct Triples { a: vec4f, b: vec4f, c: vec4f }

// Kept small: WGSL clears it for every block, and Apple's GPUs have little of such memory.
var<workgroup> cells: array<Triple, THREADS>;

fn join(first: Triple, second: Triple, moments: bool) -> Triple {
    if !moments { return Triple(first.a + second.a, first.b + second.b, first.c + second.c); }
    if second.a == 0.0 { return first; }
    if first.a == 0.0 { return second; }
    let count = first.a + second.a;
    let gap = second.b - first.b;
    let shift = gap * (second.a / count);
    return Triple(count, first.b + shift, first.c + second.c + gap * shift * first.a);
}

// Leaves each team's total in the cell of its first thread, for all to read.
fn join_team(start: Triple, thread: u32, team: u32, moments: bool) {
    var mine = start;
    cells[thread] = mine;
    workgroupBarrier();
    for (var reach = team / 2u; reach > 0u; reach /= 2u) {
        if (thread & (team - 1u)) < reach {
            mine = join(mine, cells[thread + reach], moments);
            cells[thread] = mine;
        }
        workgroupBarrier();
    }
}

fn publish(channel: u32, total: Triple, moments: bool) {
    if moments {
        put(p.mean, channel, total.b);
        put(p.variance, channel, total.c / total.a);
    } else {
        put(p.sum_gamma, channel, total.a);
        put(p.sum_beta, channel, total.b);
        if p.sum_slope != 0u { put(p.sum_slope, channel, total.c); }
    }
}

// Turns each lane's sums into the block's total for that lane's channel, and stores the totals.
fn join_block(walk: Walk, sums: Triples, moments: bool) -> Triples {
    let team = 1u << firstLeadingBit(THREADS / p.group);
    let mine = walk.thread / team;
    let member = walk.thread & (team - 1u);
    let entries = select(0u, walk.step / walk.span * p.inner, mine < walk.channels);
    var total = Triple();
    for (var lane = 0u; lane < WIDTH; lane++) {
        let own = Triple(sums.a[lane], sums.b[lane], sums.c[lane]);
        if p.group == 1u {
            total = join(total, own, moments);
        } else {
            cells[walk.thread] = own;
            workgroupBarrier();
            for (var entry = member; entry < entries; entry += team) {
                let at = (entry / p.inner * walk.channels + mine) * p.inner + entry % p.inner;
                if at % WIDTH == lane { total = join(total, cells[at / WIDTH], moments); }
            }
            workgroupBarrier();
        }
    }
    join_team(total, walk.thread, team, moments);
    if member == 0u && mine < walk.channels {
        let channel = walk.channel + mine;
        total = cells[walk.thread];
        if p.chunks == 1u {
            publish(channel, total, moments);
        } else {
            let part = p.partials + 12u * (channel * p.chunks + p.first_chunk + walk.chunk);
            put(part, 0u, total.a);
            put(part, 1u, total.b);
            put(part, 2u, total.c);
        }
    }
    let at = walk.lanes * team;
    let all = array(cells[at.x], cells[at.y], cells[at.z], cells[at.w]);
    return Triples(
        vec4f(all[0].a, all[1].a, all[2].a, all[3].a),
        vec4f(all[0].b, all[1].b, all[2].b, all[3].b),
        vec4f(all[0].c, all[1].c, all[2].c, all[3].c),
    );
}

fn merge_chunks(block: u32, thread: u32, moments: bool) {
    let team = THREADS / p.group;
    let channel = block * p.group + thread / team;
    var total = Triple();
    for (var chunk = thread % team; channel < p.channels && chunk < p.chunks; chunk += team) {
        let part = p.partials + 12u * (channel * p.chunks + chunk);
        total = join(total, Triple(fetch(part, 0u), fetch(part, 1u), fetch(part, 2u)), moments);
    }
    join_team(total, thread, team, moments);
    if thread % team == 0u && channel < p.channels { publish(channel, cells[thread], moments); }
}

// ---- The passes

// z = (x - mean) * scale + beta. The mean is taken off first, since it may dwarf the deviation.
struct Channels { mean: vec4f, inverse_deviation: vec4f, scale: vec4f, beta: vec4f, a: vec4f }

fn channels_with(walk: Walk, mean: vec4f, variance: vec4f) -> Channels {
    let s = inverseSqrt(variance + p.epsilon);
    let scale = fetch_lanes(p.gamma, walk) * s;
    return Channels(mean, s, scale, fetch_lanes(p.beta, walk), fetch_lanes(p.a, walk));
}

fn load_channels(walk: Walk) -> Channels {
    return channels_with(walk, fetch_lanes(p.mean, walk), fetch_lanes(p.variance, walk));
}

// One pass, and stable: each lane sums its values' distances from its own first value.
fn sum_moments(walk: Walk) -> Triples {
    var pivot = vec4f();
    var sum = vec4f();
    var squares = vec4f();
    for (var round = 0u; round < walk.rounds; round += 4u) {
        let x = array(
            load_x(position(walk, round, false)),
            load_x(position(walk, round + 1u, false)),
            load_x(position(walk, round + 2u, false)),
            load_x(position(walk, round + 3u, false)),
        );
        pivot = select(pivot, x[0], round == 0u);
        let d0 = x[0] - pivot;
        let d1 = select(vec4f(), x[1] - pivot, round + 1u < walk.rounds);
        let d2 = select(vec4f(), x[2] - pivot, round + 2u < walk.rounds);
        let d3 = select(vec4f(), x[3] - pivot, round + 3u < walk.rounds);
        sum += (d0 + d1) + (d2 + d3);
        squares += (d0 * d0 + d1 * d1) + (d2 * d2 + d3 * d3);
    }
    let shift = sum / f32(max(walk.rounds, 1u));
    let spread = squares - sum * shift;
    let deviations = select(spread, vec4f(), spread < vec4f());
    return join_block(walk, Triples(vec4f(f32(walk.rounds)), pivot + shift, deviations), true);
}

fn y_of(x: vec4f, c: Channels) -> vec4f {
    let z = fma(x - c.mean, c.scale, c.beta);
    return vec4f(
        neuron(z.x, c.a.x, p.b, p.c), neuron(z.y, c.a.y, p.b, p.c),
        neuron(z.z, c.a.z, p.b, p.c), neuron(z.w, c.a.w, p.b, p.c),
    );
}

fn write_y(walk: Walk, c: Channels) {
    for (var round = 0u; round < walk.rounds; round += 2u) {
        let at = vec2u(position(walk, round, true), position(walk, round + 1u, true));
        let y = array(y_of(load_x(at.x), c), y_of(load_x(at.y), c));
        store(at.x, y[0]);
        store(at.y, y[1]);  // Past the last round, this stores the same pack again.
    }
}

// What one pack adds to the three sums, the first still without its inverse deviation.
fn terms_of(x: vec4f, dy: vec4f, c: Channels) -> Triples {
    let z = fma(x - c.mean, c.scale, c.beta);
    let g = dy * vec4f(
        derivative(z.x, c.a.x, p.b, p.c), derivative(z.y, c.a.y, p.b, p.c),
        derivative(z.z, c.a.z, p.b, p.c), derivative(z.w, c.a.w, p.b, p.c),
    );
    let by_slope = vec4f(
        slope_derivative(z.x), slope_derivative(z.y), slope_derivative(z.z), slope_derivative(z.w)
    );
    return Triples(g * (x - c.mean), g, select(vec4f(), dy * by_slope, SLOPED));
}

fn store_dx(at: u32, dx: vec4f) {
    if p.add != 0u { store(at, load_out(at) + dx); } else { store(at, dx); }
}

// With fixed statistics, the same pass can write dx.
fn sum_gradients(walk: Walk, c: Channels, fixed: bool) -> Triples {
    var sums = Triples();
    for (var round = 0u; round < walk.rounds; round += 2u) {
        let at = vec2u(position(walk, round, false), position(walk, round + 1u, false));
        let one = terms_of(load_x(at.x), load_dy(at.x), c);
        let two = terms_of(load_x(at.y), load_dy(at.y), c);
        let both = round + 1u < walk.rounds;
        sums.a += one.a + select(vec4f(), two.a, both);
        sums.b += one.b + select(vec4f(), two.b, both);
        sums.c += one.c + select(vec4f(), two.c, both);
        if fixed { store_dx(at.x, c.scale * one.b); }
        if fixed && both { store_dx(at.y, c.scale * two.b); }
    }
    sums.a *= c.inverse_deviation;
    return join_block(walk, sums, false);
}

fn write_dx(walk: Walk, c: Channels, sum_gamma: vec4f, sum_beta: vec4f) {
    let by_mean = sum_beta / p.count;
    let by_variance = sum_gamma / p.count * c.inverse_deviation;
    for (var round = 0u; round < walk.rounds; round += 2u) {
        let at = vec2u(position(walk, round, true), position(walk, round + 1u, true));
        let x = array(load_x(at.x), load_x(at.y));
        let g = array(terms_of(x[0], load_dy(at.x), c).b, terms_of(x[1], load_dy(at.y), c).b);
        store_dx(at.x, c.scale * (g[0] - by_mean - (x[0] - c.mean) * by_variance));
        if round + 1u < walk.rounds {
            store_dx(at.y, c.scale * (g[1] - by_mean - (x[1] - c.mean) * by_variance));
        }
    }
}

// ---- Kernels. `forward` and `backward` need a plan of one chunk.

@compute @workgroup_size(THREADS)
fn statistics(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    sum_moments(walk_of(block_of(id), thread));
}

@compute @workgroup_size(THREADS)
fn merge_statistics(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    merge_chunks(block_of(id), thread, true);
}

@compute @workgroup_size(THREADS)
fn normalise(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    let walk = walk_of(p.blocks - 1u - block_of(id), thread);
    write_y(walk, load_channels(walk));
}

@compute @workgroup_size(THREADS)
fn forward(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    let walk = walk_of(block_of(id), thread);
    let moments = sum_moments(walk);
    write_y(walk, channels_with(walk, moments.b, moments.c / moments.a));
}

@compute @workgroup_size(THREADS)
fn gradient_sums(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    let walk = walk_of(block_of(id), thread);
    sum_gradients(walk, load_channels(walk), false);
}

@compute @workgroup_size(THREADS)
fn backward_fixed(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    let walk = walk_of(block_of(id), thread);
    sum_gradients(walk, load_channels(walk), true);
}

@compute @workgroup_size(THREADS)
fn backward(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    let walk = walk_of(block_of(id), thread);
    let channels = load_channels(walk);
    let sums = sum_gradients(walk, channels, false);
    write_dx(walk, channels, sums.a, sums.b);
}

@compute @workgroup_size(THREADS)
fn merge_sums(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    merge_chunks(block_of(id), thread, false);
}

@compute @workgroup_size(THREADS)
fn input_gradient(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if block_of(id) >= p.blocks { return; }
    let walk = walk_of(p.blocks - 1u - block_of(id), thread);
    let channels = load_channels(walk);
    write_dx(walk, channels, fetch_lanes(p.sum_gamma, walk), fetch_lanes(p.sum_beta, walk));
}
