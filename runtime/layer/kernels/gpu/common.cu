// Storage types. No header is included, so NVRTC alone can compile the kernels.

struct Half {
    unsigned short bits;
};

#ifdef __CUDACC__  // Tests that build these files for the CPU supply these two.
__device__ inline float from_half_bits(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short to_half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(double value) { return (float)value; }
__device__ inline float widen(Half value) { return from_half_bits(value.bits); }

__device__ inline void narrow(float& into, float value) { into = value; }
__device__ inline void narrow(double& into, float value) { into = value; }
__device__ inline void narrow(Half& into, float value) { into.bits = to_half_bits(value); }

__device__ inline unsigned smaller(unsigned a, unsigned b) { return a < b ? a : b; }

constexpr unsigned THREADS = $threads;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, $resident)
