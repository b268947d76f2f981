// A copy between two strided views of one shape, which may differ in type. Either may be a vector.

@group(0) @binding(2) var<storage, read> x_in: array<$stored>;
@group(0) @binding(4) var<storage, read_write> out: array<$target>;

struct Arguments {
    x: u32, dy: u32, out: u32, padding: u32,
    axes: array<vec4i, $axes>,  // The size, the source's stride and the target's.
    count: u32,
}

@compute @workgroup_size(THREADS)
fn copy(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var rest = block_of(id) * THREADS + thread;
    if rest >= p.count { return; }
    var at = vec2i(vec2u(p.x, p.out));
    for (var axis = $axes - 1; axis >= 0; axis--) {
        let size = u32(p.axes[axis].x);
        at += i32(rest % size) * p.axes[axis].yz;
        rest /= size;
    }
    $out[at.y] = $target($x[at.x]);
}
