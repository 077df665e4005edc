// Operations on floats, with NumPy's results. library.py says how this is read.
//
// The CPU's code for these relies on IEEE arithmetic. A shader compiler may reassociate, and may
// take it that no NaN occurs, so here special values are told by their bits, and no formula
// depends on a rounding error. WGSL's own sin, cos, atan and log are too rough to use.

// for f32 f64
fn from_bits_T(bits: U) -> T { return bitcast<T>(bits); }
fn magnitude_T(x: T) -> U { return bitcast<U>(x) & ~SIGN; }
fn infinity_T() -> T { return from_bits_T(EXPONENT); }
fn nan_T() -> T { return from_bits_T(EXPONENT | (EXPONENT >> 1u)); }
fn is_nan_T(x: T) -> bool { return magnitude_T(x) > EXPONENT; }
fn is_infinite_T(x: T) -> bool { return magnitude_T(x) == EXPONENT; }
fn is_finite_T(x: T) -> bool { return magnitude_T(x) < EXPONENT; }
fn is_zero_T(x: T) -> bool { return magnitude_T(x) == U(0); }
fn are_ordered_T(a: T, b: T) -> bool { return max(magnitude_T(a), magnitude_T(b)) <= EXPONENT; }
fn signbit_T(x: T) -> bool { return (bitcast<U>(x) & SIGN) != U(0); }
fn copysign_T(x: T, y: T) -> T { return from_bits_T(magnitude_T(x) | (bitcast<U>(y) & SIGN)); }
fn negative_T(x: T) -> T { return from_bits_T(bitcast<U>(x) ^ SIGN); }
fn absolute_T(x: T) -> T { return from_bits_T(magnitude_T(x)); }
fn exponent_T(x: T) -> i32 { return i32(u32(magnitude_T(x) >> FRACTION)) - BIAS; }
fn with_exponent_T(x: T, n: i32) -> T {
    return from_bits_T((bitcast<U>(x) & ~EXPONENT) | (U(u32(n + BIAS)) << FRACTION));
}
fn ldexp_T(x: T, n: i32) -> T {
    return x * with_exponent_T(T(1), n >> 1u) * with_exponent_T(T(1), n - (n >> 1u));
}

fn less_T(a: T, b: T) -> bool { return (a < b) & are_ordered_T(a, b); }
fn less_equal_T(a: T, b: T) -> bool { return (a <= b) & are_ordered_T(a, b); }
fn equal_T(a: T, b: T) -> bool { return (a == b) & are_ordered_T(a, b); }
fn not_equal_T(a: T, b: T) -> bool { return !equal_T(a, b); }
fn sorts_before_T(a: T, b: T) -> bool { return !is_nan_T(a) & ((a < b) | is_nan_T(b)); }
fn maximum_T(a: T, b: T) -> T { return select(max(a, b), nan_T(), !are_ordered_T(a, b)); }
fn minimum_T(a: T, b: T) -> T { return select(min(a, b), nan_T(), !are_ordered_T(a, b)); }
fn sign_T(x: T) -> T { return select(select(copysign_T(T(1), x), T(0), is_zero_T(x)), x, is_nan_T(x)); }

fn divide_T(a: T, b: T) -> T { return a / b; }
fn sqrt_T(x: T) -> T { return select(sqrt(x), nan_T(), x < 0.0); }
fn nextafter_T(x: T, y: T) -> T {
    if !are_ordered_T(x, y) { return nan_T(); }
    if bitcast<U>(x) == bitcast<U>(y) || (is_zero_T(x) && is_zero_T(y)) { return y; }
    if is_zero_T(x) { return copysign_T(from_bits_T(U(1)), y); }
    let grows = signbit_T(x) == signbit_T(y) && magnitude_T(y) > magnitude_T(x);
    return from_bits_T(select(bitcast<U>(x) - U(1), bitcast<U>(x) + U(1), grows));
}
fn hypot_T(x: T, y: T) -> T {
    if is_infinite_T(x) || is_infinite_T(y) { return infinity_T(); }
    let large = maximum_T(abs(x), abs(y));
    let n = clamp(exponent_T(large), 2 - BIAS, BIAS - 2);
    let a = x * with_exponent_T(T(1), -n);
    let b = y * with_exponent_T(T(1), -n);
    return sqrt(a * a + b * b) * with_exponent_T(T(1), n);
}

// Long division, in which each subtraction is exact.
fn fmod_T(a: T, b: T) -> T {
    if !is_finite_T(a) || is_nan_T(b) || is_zero_T(b) { return nan_T(); }
    if exponent_T(b) == -BIAS { return copysign_T(T(0), a); }
    var rest = abs(a);
    while magnitude_T(rest) >= magnitude_T(b) {
        let part = with_exponent_T(abs(b), exponent_T(rest));
        rest -= select(part, part * 0.5, part > rest);
    }
    return copysign_T(rest, a);
}
fn overshoots_T(rest: T, b: T) -> bool { return !is_zero_T(rest) && signbit_T(rest) != signbit_T(b); }
fn remainder_T(a: T, b: T) -> T {
    let rest = fmod_T(a, b);
    return select(copysign_T(rest, b), rest + b, overshoots_T(rest, b));
}
fn floor_divide_T(a: T, b: T) -> T {
    if is_zero_T(b) { return a / b; }
    let rest = fmod_T(a, b);
    let whole = rint_T((a - rest) / b) - select(T(0), T(1), overshoots_T(rest, b));
    return select(whole, copysign_T(T(0), a / b), is_zero_T(whole));
}

fn expm1_T(x: T) -> T {
    if abs(x) < 0.35 { return small_expm1_T(x); }
    return exp_T(x) - 1.0;
}
fn exp2_T(x: T) -> T {
    let limited = clamp(x, T(4 - 2 * BIAS), T(2 * BIAS));
    let n = rint_T(limited);
    let fraction = small_expm1_T((limited - n) * 0.6931471805599453) + 1.0;
    return select(ldexp_T(fraction, i32(n)), x, is_nan_T(x));
}
fn tanh_T(x: T) -> T {
    let less_one = expm1_T(min(abs(x), 20.0) * 2.0);
    return select(copysign_T(less_one / (less_one + 2.0), x), x, is_nan_T(x));
}
// Of a large argument. It is finite a little further than exp is.
fn half_exp_T(x: T) -> T {
    let root = exp_T(abs(x) * 0.5);
    return root * ldexp_T(root, -1);
}
fn sinh_T(x: T) -> T {
    let less_one = expm1_T(abs(x));
    let usual = (less_one + less_one / (less_one + 1.0)) * 0.5;
    return copysign_T(select(usual, half_exp_T(x), abs(x) > 40.0), x);
}
fn cosh_T(x: T) -> T {
    let exponential = exp_T(abs(x));
    return select(exponential * 0.5 + 0.5 / exponential, half_exp_T(x), abs(x) > 40.0);
}

// log((1 + s) / (1 - s)), for |s| < 0.2.
fn log_ratio_T(s: T) -> T { return 2.0 * s * odd_series_T(s * s); }
// n and log(m), where x = m * 2^n and m is near 1.
fn split_log_T(x: T) -> vec2<T> {
    if is_zero_T(x) { return vec2(-infinity_T(), T(0)); }
    if signbit_T(x) { return vec2(nan_T(), T(0)); }
    if !is_finite_T(x) { return vec2(x, T(0)); }
    let shift = select(0, 64, exponent_T(x) == -BIAS);
    let normal = x * with_exponent_T(T(1), shift);
    let is_high = i32(with_exponent_T(normal, 0) > 1.4142135623730951);
    let m = with_exponent_T(normal, -is_high);
    return vec2(T(exponent_T(normal) + is_high - shift), log_ratio_T((m - 1.0) / (m + 1.0)));
}
fn log_T(x: T) -> T {
    let parts = split_log_T(x);
    return parts.x * 0.6931471805599453 + parts.y;
}
fn log2_T(x: T) -> T {
    let parts = split_log_T(x);
    return parts.x + parts.y * 1.4426950408889634;
}
fn log10_T(x: T) -> T {
    let usual = log_T(x) * 0.4342944819032518;
    let whole = rint_T(usual);
    return select(usual, whole, abs(whole) < 24.0 && whole_power_T(T(10), i32(whole)) == x);
}
fn log1p_T(x: T) -> T {
    if abs(x) < 0.3 { return log_ratio_T(x / (x + 2.0)); }
    return log_T(x + 1.0);
}
fn arcsinh_T(x: T) -> T {
    let size = abs(x);
    if !less_T(size, T(1e9)) { return copysign_T(log_T(size) + 0.6931471805599453, x); }
    return copysign_T(log1p_T(size + size * size / (sqrt(size * size + 1.0) + 1.0)), x);
}
fn arccosh_T(x: T) -> T {
    if !less_T(x, T(1e9)) { return log_T(x) + 0.6931471805599453; }
    let above = x - 1.0;
    return select(log1p_T(above + sqrt(above * (x + 1.0))), nan_T(), x < 1.0);
}
fn arctanh_T(x: T) -> T { return (log1p_T(x) - log1p_T(-x)) * 0.5; }

// For |n| < 32.
fn whole_power_T(x: T, n: i32) -> T {
    var result = T(1);
    var square = x;
    for (var left = abs(n) & 31; left != 0; left >>= 1u) {
        if (left & 1) != 0 { result *= square; }
        square *= square;
    }
    return select(result, 1.0 / result, n < 0);
}
fn power_T(x: T, y: T) -> T {
    let is_whole = equal_T(trunc_T(y), y);
    if is_whole && abs(y) < 32.0 { return whole_power_T(x, i32(y)); }
    if equal_T(x, T(1)) || (equal_T(x, T(-1)) && is_infinite_T(y)) { return T(1); }
    if !are_ordered_T(x, y) || (x < 0.0 && is_finite_T(x) && !is_whole) { return nan_T(); }
    let size = select(exp2_T(y * log2_T(abs(x))), sqrt(abs(x)), y == 0.5);
    return select(size, copysign_T(size, x), is_whole && trunc_T(y * 0.5) != y * 0.5);
}
// One step of Newton's method doubles the digits of the guess.
fn cbrt_T(x: T) -> T {
    if is_zero_T(x) || !is_finite_T(x) { return x; }
    let guess = exp2_T(log2_T(abs(x)) / 3.0);
    return copysign_T(guess + (abs(x) / (guess * guess) - guess) / 3.0, x);
}

fn arctan2_T(y: T, x: T) -> T {
    if !are_ordered_T(x, y) { return nan_T(); }
    let low = min(abs(x), abs(y));
    var slope = select(low / max(abs(x), abs(y)), T(1), is_infinite_T(low));
    slope = select(slope, T(0), is_zero_T(low));
    // Halving the angle twice brings its tangent below 0.2.
    slope /= 1.0 + sqrt(1.0 + slope * slope);
    slope /= 1.0 + sqrt(1.0 + slope * slope);
    var angle = 4.0 * slope * odd_series_T(-slope * slope);
    angle = select(angle, 1.5707963267948966 - angle, abs(y) > abs(x));
    return copysign_T(select(angle, 3.141592653589793 - angle, signbit_T(x)), y);
}
fn arctan_T(x: T) -> T { return arctan2_T(x, T(1)); }
fn arcsin_T(x: T) -> T { return arctan2_T(x, sqrt_T((1.0 - x) * (1.0 + x))); }
fn arccos_T(x: T) -> T { return arctan2_T(sqrt_T((1.0 - x) * (1.0 + x)), x); }

// What is left of x after its nearest quarter turn, and the number of that modulo 4. This is Payne
// and Hanek's reduction: only two words of 2 / pi matter, and the exponent says which.
fn quarter_turns_T(x: T) -> vec2<T> {
    let first = u32(exponent_T(x) + WIDTH - 2) - FRACTION;
    let words = two_over_pi_T(first / WIDTH);
    let shift = vec2(first % WIDTH);
    let window = (words.xy << shift) | ((words.yz >> vec2(1u)) >> (WIDTH - 1 - shift));
    let digits = (magnitude_T(x) & ~EXPONENT) | (U(1) << FRACTION);
    let high = digits * window.x + multiply_high_U(digits, window.y);
    let low = digits * window.y;
    let unit = with_exponent_T(T(1), -WIDTH);
    let fraction = T(bitcast<I>((high << 2u) | (low >> (WIDTH - 2)))) + T(low << 2u) * unit;
    return vec2(fraction * unit * 1.5707963267948966, T((high + (SIGN >> 2u)) >> (WIDTH - 2)));
}
// The sine of `x` plus so many quarter turns.
fn turned_sine_T(x: T, turns: i32) -> T {
    if !is_finite_T(x) { return nan_T(); }
    var parts = vec2(x, T(0));
    if abs(x) > 0.785 { parts = quarter_turns_T(abs(x)) * copysign_T(T(1), x); }
    let quadrant = i32(parts.y) + turns;
    let is_cosine = (quadrant & 1) != 0;
    // Taylor's series, in which each term is the one before times -x^2 / (n (n + 1)).
    var series = T(1);
    for (var term = SINE_TERMS; term > 0; term--) {
        let n = T(2 * term);
        series = 1.0 - series * parts.x * parts.x * select(1.0 / (n * n + n), 1.0 / (n * n - n), is_cosine);
    }
    let result = select(series * parts.x, series, is_cosine);
    return select(result, -result, (quadrant & 2) != 0);
}
fn sin_T(x: T) -> T { return turned_sine_T(x, 0); }
fn cos_T(x: T) -> T { return turned_sine_T(x, 1); }
fn tan_T(x: T) -> T { return sin_T(x) / cos_T(x); }

// exp(x) - 1, for |x| < 0.35.
fn small_expm1_T(x: T) -> T {
    var series = T(1);
    for (var n = SERIES_TERMS; n > 1; n--) { series = 1.0 + series * x * (1.0 / T(n)); }
    return series * x;
}
// 1 + z / 3 + z^2 / 5 + ..., for |z| < 0.04.
fn odd_series_T(z: T) -> T {
    var series = T(0);
    for (var n = SERIES_TERMS - 2; n >= 0; n--) { series = series * z + 1.0 / T(2 * n + 1); }
    return series;
}

// for f32
fn exp_T(x: T) -> T { return select(exp(x), x, is_nan_T(x)); }
// Taylor's series near 0, and further out formula 7.1.26 of Abramowitz and Stegun.
fn erf_T(x: T) -> T {
    let z = x * x;
    let near = 1.0 - z * (1.0 / 3.0 - z * (0.1 - z * (1.0 / 42.0 - z * (1.0 / 216.0 - z / 1320.0))));
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(copysign_T(1.0 - tail * exp_T(-z), x), 1.1283791670955126 * x * near, z < 0.25);
}
fn floor_T(x: T) -> T { return floor(x); }
fn ceil_T(x: T) -> T { return ceil(x); }
fn rint_T(x: T) -> T { return round(x); }
fn trunc_T(x: T) -> T { return trunc(x); }
// Three words of 2 / pi, of which word 0 is its whole part.
fn two_over_pi_T(at: u32) -> vec3<U> {
    var words = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u);
    return vec3(words[at], words[at + 1u], words[at + 2u]);
}
// The nearest float16. WGSL's own conversions may round either way, and are undefined on overflow.
fn to_half_T(x: T) -> u32 {
    let size = magnitude_T(x);
    var half = (size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
    half = select(half, u32(round(abs(x) * 0x1p24)), size < 0x38800000u);
    half = select(half, select(0x7c00u, 0x7e00u, is_nan_T(x)), size >= 0x477ff000u);
    return half | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}
fn from_half_T(half: u32) -> T { return unpack2x16float(half).x; }
fn next_half_T(x: T, y: T) -> T {
    if !are_ordered_T(x, y) { return nan_T(); }
    if x == y { return x; }
    if is_zero_T(x) { return copysign_T(0x1p-24, y); }
    return from_half_T(select(to_half_T(x) - 1u, to_half_T(x) + 1u, (x < y) != signbit_T(x)));
}

// for f64
fn exp_T(x: T) -> T {
    let limited = clamp(x, -800.0, 800.0);
    let n = rint_T(limited * 1.4426950408889634);
    let rest = fma(n, -1.9082149292705877e-10, fma(n, -0.6931471803691238, limited));
    return select(ldexp_T(small_expm1_T(rest) + 1.0, i32(n)), x, is_nan_T(x));
}
// Near 0 a series whose terms are all positive, and further out a continued fraction.
fn erf_T(x: T) -> T {
    if !less_T(abs(x), T(6)) { return sign_T(x); }
    if abs(x) > 2.0 {
        var fraction = abs(x);
        for (var n = 60; n > 0; n--) { fraction = abs(x) + 0.5 * T(n) / fraction; }
        return copysign_T(1.0 - 0.5641895835477563 * exp_T(-x * x) / fraction, x);
    }
    var term = x;
    var sum = x;
    for (var n = 3; abs(term) > abs(sum) * 1e-17; n += 2) {
        term *= 2.0 * x * x / T(n);
        sum += term;
    }
    return 1.1283791670955126 * exp_T(-x * x) * sum;
}
// llvmpipe's own rounding of float64 does nothing above 2^24.
fn trunc_T(x: T) -> T {
    let fraction = (~SIGN & ~EXPONENT) >> u32(clamp(exponent_T(x), 0, 63));
    return from_bits_T(bitcast<U>(x) & select(~fraction, SIGN, exponent_T(x) < 0));
}
fn floor_T(x: T) -> T { return select(trunc_T(x), trunc_T(x) - 1.0, trunc_T(x) > x); }
fn ceil_T(x: T) -> T { return select(trunc_T(x), trunc_T(x) + 1.0, trunc_T(x) < x); }
fn rint_T(x: T) -> T {
    let whole = trunc_T(x);
    let rest = abs(x - whole);
    let goes_out = rest > 0.5 || (rest == 0.5 && trunc_T(whole * 0.5) != whole * 0.5);
    return select(whole, whole + copysign_T(T(1), x), goes_out);
}
fn two_over_pi_T(at: u32) -> vec3<U> {
    var words = array(
        0lu, 0xa2f9836e4e441529lu, 0xfc2757d1f534ddc0lu, 0xdb6295993c439041lu,
        0xfe5163abdebbc561lu, 0xb7246e3a424dd2e0lu, 0x06492eea09d1921clu, 0xfe1deb1cb129a73elu,
        0xe88235f52ebb4484lu, 0xe99c7026b45f7e41lu, 0x3991d639835339f4lu, 0x9c845f8bbdf9283blu,
        0x1ff897ffde05980flu, 0xef2f118b5a0a6d1flu, 0x6d367ecf27cb09b7lu, 0x4f463f669e5fea2dlu,
        0x7527bac7ebe5f17blu, 0x3d0739f78a5292ealu, 0x6bfb5fb11f8d5d08lu
    );
    return vec3(words[at], words[at + 1u], words[at + 2u]);
}
