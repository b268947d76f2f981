// The functions that the neuron table's formulas call, and the neuron made from them.

__device__ inline float nf_choose(bool condition, float yes, float no) {
    return condition ? yes : no;
}
__device__ inline float nf_abs(float x) { return fabsf(x); }
__device__ inline float nf_exp(float x) { return expf(x); }
__device__ inline float nf_expm1(float x) { return expm1f(x); }
__device__ inline float nf_log(float x) { return logf(x); }
__device__ inline float nf_log1p(float x) { return log1pf(x); }
__device__ inline float nf_pow(float x, float y) { return powf(x, y); }
__device__ inline float nf_tanh(float x) { return tanhf(x); }
__device__ inline float nf_erf(float x) { return erff(x); }
__device__ inline float nf_sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ inline float neuron(float x, float a, float b, float c) { return $formula; }
__device__ inline float derivative(float x, float a, float b, float c) { return $derivative; }
__device__ inline float slope_derivative(float x) { return $slope_derivative; }
