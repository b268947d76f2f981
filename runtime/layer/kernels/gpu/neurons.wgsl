// The functions that the neuron table's formulas call, and the neuron made from them.

fn nf_choose(condition: bool, yes: f32, no: f32) -> f32 { return select(no, yes, condition); }

fn nf_abs(x: f32) -> f32 { return abs(x); }

fn nf_log(x: f32) -> f32 {
    let inside = select(x, log(x), is_finite(x));
    return select(select(inside, -infinity(), x == 0.0), not_a_number(), x < 0.0);
}

// log(1 + x) = 2 atanh(x / (2 + x)), by its series where the sum would lose x.
fn nf_log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let q = s * s;
    let tail = 1.0 / 7.0 + q * (1.0 / 9.0 + q * (1.0 / 11.0 + q * (1.0 / 13.0)));
    let series = 2.0 * s * (1.0 + q * (1.0 / 3.0 + q * (0.2 + q * tail)));
    return select(nf_log(1.0 + x), series, abs(x) < 0.5);
}

fn nf_pow(x: f32, y: f32) -> f32 {
    let size = nf_exp(y * nf_log(abs(x)));
    let odd = floor(0.5 * y) != 0.5 * y;
    let negative = select(not_a_number(), select(size, -size, odd), floor(y) == y);
    return select(select(size, negative, x < 0.0), 1.0, y == 0.0);
}

// The built-in tanh overflows to NaN on some GPUs; this exponent is never positive.
fn nf_tanh(x: f32) -> f32 {
    let e = nf_expm1(-2.0 * abs(x));
    return select(-e, e, x < 0.0) / (e + 2.0);
}

fn nf_sigmoid(x: f32) -> f32 {
    let e = nf_exp(-abs(x));
    return select(e, 1.0, x > 0.0) / (1.0 + e);
}

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
fn nf_erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * min(abs(x), 10.0));
    let tail = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    let size = 1.0 - t * (0.254829592 + t * (-0.284496736 + t * tail)) * nf_exp(-x * x);
    return select(size, -size, x < 0.0);
}

fn neuron(x: f32, a: f32, b: f32, c: f32) -> f32 { return $formula; }
fn derivative(x: f32, a: f32, b: f32, c: f32) -> f32 { return $derivative; }
fn slope_derivative(x: f32) -> f32 { return $slope_derivative; }
