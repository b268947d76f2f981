// Just enough of CUDA for g++ to build the kernels. A block's threads are fibers that take turns,
// in an order that changes with every barrier, so that a missing barrier gives a wrong result.

#include <ucontext.h>

#define UNCHECKED __attribute__((no_sanitize("undefined", "address")))

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ __attribute__((section("shared_memory")))
#define __syncthreads() barrier(__LINE__, false)
#define __syncthreads_or(vote) barrier(__LINE__, vote)

extern "C" {
float fabsf(float), expf(float), expm1f(float), logf(float), log1pf(float), tanhf(float);
float erff(float), sqrtf(float), powf(float, float), fmaf(float, float, float);
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));
}

static float rsqrtf(float x) { return 1.0f / sqrtf(x); }
static float from_half_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_half_bits(float x) {
    return __builtin_bit_cast(unsigned short, (_Float16)x);
}

static struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;

namespace fibers {
constexpr int COUNT = 256, FINISHED = -1;
using Place = void* [5];
static Place scheduler, places[COUNT];
static char stacks[COUNT][(1 << 14) + 320];  // An odd size spreads them over the cache.
static int waiting_at[COUNT];
static bool started, votes, outcome;
static void (*body)();

// swapcontext would make a system call at every turn, so it only starts each fiber.
UNCHECKED static void resume(Place place) { __builtin_longjmp(place, 1); }

UNCHECKED static void change(Place from, Place to) {
    if (!__builtin_setjmp(from)) resume(to);
}

UNCHECKED static void wait_at(int line) {
    waiting_at[threadIdx.x] = line;
    change(places[threadIdx.x], scheduler);
}

UNCHECKED static void serve() {
    for (;; body()) wait_at(FINISHED);
}

UNCHECKED static void start(char* stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, sizeof stacks[0]};
    makecontext(&context, serve, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Returns whether all threads of each block met at the same barriers.
UNCHECKED static bool run(unsigned blocks, unsigned seed) {
    for (threadIdx.x = 0; !started && threadIdx.x < COUNT; ++threadIdx.x) start(stacks[threadIdx.x]);
    started = true;
    gridDim.x = blocks;
    bool reversed = seed % 2;
    for (unsigned block = 0; block < blocks; ++block) {
        blockIdx.x = reversed ? blocks - 1 - block : block;
        __builtin_memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
        do {
            seed = seed * 1664525 + 1013904223;
            outcome = votes, votes = false;
            for (unsigned turn = 0; turn < COUNT; ++turn) {
                threadIdx.x = (turn * (seed >> 24 | 1) + (seed >> 16)) % COUNT;
                change(scheduler, places[threadIdx.x]);
            }
            for (int line : waiting_at)
                if (line != waiting_at[0]) return started = false;
        } while (waiting_at[0] != FINISHED);
    }
    return true;
}
}  // namespace fibers

UNCHECKED static bool barrier(int line, bool vote) {
    fibers::votes |= vote;
    fibers::wait_at(line);
    return fibers::outcome;
}

// Goes after the kernels' source, where `Arguments` is known.
#define LAUNCHER                                                                                  \
    extern "C" const unsigned argument_bytes = sizeof(Arguments);                                 \
    extern "C" bool launch(void (*kernel)(Arguments), void* given, unsigned size, unsigned seed) { \
        static void (*chosen)(Arguments);                                                         \
        static Arguments arguments;                                                               \
        chosen = kernel;                                                                          \
        __builtin_memcpy(&arguments, given, sizeof arguments);                                    \
        fibers::body = [] { chosen(arguments); };                                                 \
        return fibers::run(size, seed);                                                           \
    }
