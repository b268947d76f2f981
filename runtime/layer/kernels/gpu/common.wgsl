// What every shader starts with.

const THREADS = ${threads}u;

// All vectors live in one buffer, so that a shader needs few bindings. An address counts bytes.
@group(0) @binding(0) var<uniform> p: Arguments;
@group(0) @binding(1) var<storage, read_write> heap: array<f32>;

fn fetch(address: u32, index: u32) -> f32 { return heap[address / 4u + index]; }
fn put(address: u32, index: u32, value: f32) { heap[address / 4u + index] = value; }

// One dimension allows too few blocks, so a launch is a rectangle, whose last blocks are idle.
fn block_of(id: vec3u) -> u32 { return id.y * ${grid_width}u + id.x; }

// exp(x) - 1, by its series where the difference would cancel.
fn nf_expm1(x: f32) -> f32 {
    let tail = 1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0)));
    let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * tail)));
    return select(nf_exp(x) - 1.0, series, abs(x) < 0.5);
}

// Metal compiles with fast math, which may assume that floats are finite; their bits are safe.
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u; }
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }

// WGSL refuses a constant that is not finite, so these pass through an argument.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }

// WGSL leaves its own functions undefined where the result is not finite. Ours follow C.
fn nf_exp(x: f32) -> f32 {
    return select(select(exp(clamp(x, -104.0, 88.72283)), infinity(), x > 88.72283), x, is_nan(x));
}
