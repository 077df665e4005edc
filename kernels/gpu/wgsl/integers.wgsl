// Operations on bools and integers, with NumPy's results. library.py says how this is read.

// for bool
fn maximum_T(a: T, b: T) -> T { return a | b; }
fn minimum_T(a: T, b: T) -> T { return a & b; }
fn bitwise_xor_T(a: T, b: T) -> T { return a != b; }
fn invert_T(a: T) -> T { return !a; }
fn less_T(a: T, b: T) -> bool { return !a & b; }
fn less_equal_T(a: T, b: T) -> bool { return !a | b; }

// for bool i32 u32 i64 u64
fn equal_T(a: T, b: T) -> bool { return a == b; }
fn not_equal_T(a: T, b: T) -> bool { return a != b; }
fn bitwise_and_T(a: T, b: T) -> T { return a & b; }
fn bitwise_or_T(a: T, b: T) -> T { return a | b; }
fn sorts_before_T(a: T, b: T) -> bool { return less_T(a, b); }

// for i32 u32 i64 u64 f32 f64
fn add_T(a: T, b: T) -> T { return a + b; }
fn subtract_T(a: T, b: T) -> T { return a - b; }
fn multiply_T(a: T, b: T) -> T { return a * b; }

// for i32 u32 i64 u64
fn less_T(a: T, b: T) -> bool { return a < b; }
fn less_equal_T(a: T, b: T) -> bool { return a <= b; }
fn maximum_T(a: T, b: T) -> T { return select(a, b, b > a); }
fn minimum_T(a: T, b: T) -> T { return select(a, b, b < a); }
fn negative_T(a: T) -> T { return T(0) - a; }
fn absolute_T(a: T) -> T { return select(a, T(0) - a, a < T(0)); }
fn sign_T(a: T) -> T { return select(select(T(0), T(1), a > T(0)), ~T(0), a < T(0)); }
fn bitwise_xor_T(a: T, b: T) -> T { return a ^ b; }
fn invert_T(a: T) -> T { return ~a; }
fn is_whole_shift_T(b: T) -> bool { return b < T(0) || b >= T(WIDTH); }
fn left_shift_T(a: T, b: T) -> T { return select(a << u32(b), T(0), is_whole_shift_T(b)); }
fn right_shift_T(a: T, b: T) -> T {
    return select(a >> u32(b), select(T(0), ~T(0), a < T(0)), is_whole_shift_T(b));
}
// The quotient as in C, or 0 for a divisor of 0.
fn truncated_T(a: T, b: T) -> T {
    if b == T(0) { return T(0); }
    if b < T(0) && b == ~T(0) { return T(0) - a; }
    return a / b;
}
fn fmod_T(a: T, b: T) -> T { return select(a - truncated_T(a, b) * b, T(0), b == T(0)); }
fn overshoots_T(rest: T, b: T) -> bool { return rest != T(0) && (rest < T(0)) != (b < T(0)); }
fn remainder_T(a: T, b: T) -> T {
    let rest = fmod_T(a, b);
    return select(rest, rest + b, overshoots_T(rest, b));
}
fn floor_divide_T(a: T, b: T) -> T {
    return truncated_T(a, b) - select(T(0), T(1), overshoots_T(fmod_T(a, b), b));
}
fn power_T(a: T, b: T) -> T {
    if b < T(0) { return select(T(0), select(T(1), a, (b & T(1)) != T(0)), absolute_T(a) == T(1)); }
    var result = T(1);
    var square = a;
    for (var left = b; left != T(0); left >>= 1u) {
        if (left & T(1)) != T(0) { result *= square; }
        square *= square;
    }
    return result;
}

// for u32 u64
// The upper word of a product.
fn multiply_high_T(a: T, b: T) -> T {
    let half = u32(WIDTH / 2);
    let low = ~T(0) >> half;
    let cross = (a >> half) * (b & low) + (((a & low) * (b & low)) >> half);
    let other = (a & low) * (b >> half) + (cross & low);
    return (a >> half) * (b >> half) + (cross >> half) + (other >> half);
}

// for i32
// As an i64. Mesa 22.3 miscompiles a comparison of a plain conversion with a constant.
fn widened_T(a: T) -> i64 { return bitcast<i64>(u64(u32(a)) | (u64(u32(a >> 31u)) << 32u)); }
