// A copy between two strided views of one shape, which may differ in type.

struct Axis {
    unsigned size;
    int source_stride, target_stride, padding;
};

struct Arguments {
    const $stored* source;
    const void* no_dy;
    $target* target;
    const void* padding;
    Axis axes[$axes];
    unsigned count;
};

KERNEL copy(Arguments p) {
    unsigned rest = blockIdx.x * THREADS + threadIdx.x;
    if (rest >= p.count) return;
    int from = 0, to = 0;
#pragma unroll
    for (int axis = $axes - 1; axis >= 0; --axis) {
        int index = rest % p.axes[axis].size;
        rest /= p.axes[axis].size;
        from += index * p.axes[axis].source_stride;
        to += index * p.axes[axis].target_stride;
    }
    narrow(p.target[to], widen(p.source[from]));
}
