"""Control flow, functions and sequences."""

import numpy as np
import pytest

import timelane as tl
from helpers.onnx_models import assert_matches, normal, parse

pytestmark = pytest.mark.filterwarnings("error:no native kernels")


def test_branches_share_a_weight_and_differ_in_size(device):
    model = parse(
        """g (bool twice, float[n, 4] x) => (y, z) {
            y = If(twice) <
                then_branch = a () => (float[m, 4] r) { p = MatMul(x, w) r = Concat<axis=0>(p, p) },
                else_branch = b () => (float[m, 4] r) { r = MatMul(x, w) }>
            z = MatMul(y, w)
        }""",
        w=normal(4, 4),
    )
    calls = ({"twice": np.array(twice), "x": normal(3, 4)} for twice in (True, False))
    assert_matches(model, *calls, device=device)


def test_a_loop_grows_its_carry_stacks_rows_and_stops_early(device):
    model = parse(
        """g (int64 limit, bool begin, float[n] x, float top) => (all, totals) {
            all, totals = Loop(limit, begin, x) <body =
                b (int64 i, bool on, float[k] seen) => (bool again, float[m] more, float[1] total) {
                    total = ReduceSum(seen)
                    more = Concat<axis=0>(seen, total)
                    again = Less(total, top)
                }>
        }"""
    )
    calls = [
        {
            "limit": np.array(n),
            "begin": np.array(on),
            "x": np.ones(2, "f4"),
            "top": np.array(50, "f4"),
        }
        for n, on in ((3, True), (99, True), (0, True), (5, False))
    ]
    assert_matches(model, *calls, device=device)


def test_a_carried_number_may_gain_axes_in_the_first_steps(device):
    model = parse(
        """g (int64 limit, float[n] x, float top) => (last, before, rows) <float zero = {0}> {
            last, before, rows = Loop(limit, "", zero, zero) <body =
                b (int64 i, bool on, sum, previous) => (bool again, more, same, row) {
                    step = Cast<to = 1>(i)
                    shifted = Add(x, step)
                    more = Add(sum, shifted)
                    same = Identity(sum)
                    row = Add(more, previous)
                    total = ReduceSum<keepdims = 0>(more)
                    again = Less(total, top)
                }>
        }"""
    )
    x = np.arange(3, dtype=np.float32)
    cases = [(2, 99), (3, 99), (9, 99), (9, 20), (9, 5)]
    calls = [{"limit": np.array(n), "x": x, "top": np.array(top, "f4")} for n, top in cases]
    assert_matches(model, *calls, device=device)
    last, before, rows = tl.compile(model, device=device)(0, x, 9.0)
    assert (last.tolist(), before.tolist(), rows.size) == ([0], [0], 0)


def test_a_squeeze_of_a_size_that_varies_is_exact_or_fails_if_more_follows(device):
    model = parse("g (float[n, 1] x) => (y) { s = Squeeze(x) r = Relu(s) y = Shape(r) }")
    assert_matches(model, {"x": normal(3, 1)}, device=device)
    with pytest.raises(tl.InputError, match="say which axes to squeeze"):
        tl.compile(model, device=device)(normal(1, 1))


def test_the_body_can_end_a_loop_that_began_with_no_condition(device):
    model = parse(
        """g (int64 limit, float x) => (y) {
            y = Loop(limit, , x) <body = b (int64 i, bool on, float a) => (bool go, float sum) {
                sum = Add(a, x)
                go = Less(sum, top)
            }>
        }""",
        top=np.float32(3),
    )
    assert_matches(model, {"limit": np.array(9), "x": np.array(1, "f4")}, device=device)


def test_nested_loops_see_outer_names(device):
    model = parse(
        """g (int64 count, float[2] x) => (y) {
            y = Loop(count, , x) <body =
              outer (int64 i, bool on, float[2] a) => (bool go, float[2] b) {
                go = Identity(on)
                b = Loop(i, , a) <body =
                  inner (int64 j, bool c, float[2] p) => (bool d, float[2] q) {
                    d = Identity(c)
                    q = Add(p, x)
                }>
            }>
        }"""
    )
    assert_matches(model, *({"count": np.array(n), "x": normal(2)} for n in (0, 4)), device=device)


def test_a_scan_goes_along_any_axis_in_either_direction(device):
    model = parse(
        """g (float[3] start, float[3, n] x) => (last, sums) {
            last, sums = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1],
                scan_input_directions=[1], scan_output_axes=[-1], scan_output_directions=[1],
                body = b (float[3] total, float[3] row) => (float[3] next, float[3] out) {
                    next = Add(total, row)
                    out = Neg(next)
                }>
        }"""
    )
    assert_matches(model, {"start": normal(3), "x": normal(3, 5)}, device=device)


def test_functions_pass_attributes_and_optional_inputs_on(device):
    model = parse(
        """g (float[n] x) => (y, z) {
            y = local.Twice<slope=0.5>(x, top)
            z = local.Twice(x)
        }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Twice <slope: float = 0.25> (a, high) => (b) {
            once = local.Leak<by: float = @slope>(a)
            again = local.Leak<by: float = @slope>(once)
            b = Clip(again, , high)
        }
        <domain: "local", opset_import: ["" : 21]>
        Leak <by> (a) => (b) { b = LeakyRelu<alpha: float = @by>(a) }""",
        top=np.float32(1),
    )
    y, z = tl.compile(model, device=device)([-16.0, 3.0])
    assert (y.tolist(), z.tolist()) == ([-4, 1], [-1, 3])


def test_sequences_of_fixed_length(device):
    model = parse(
        """g (float[n, 5] x) => (y, count) {
            parts = SplitToSequence<axis=1>(x, two)
            last = SequenceAt(parts, two)
            rest = SequenceErase(parts)
            turned = SequenceInsert(rest, last, zero)
            negated = SequenceMap(turned)
                <body = b (float[a, b] p) => (float[a, b] q) { q = Neg(p) }>
            y = ConcatFromSequence<axis=1>(negated)
            count = SequenceLength(rest)
        }""",
        two=np.int64(2),
        zero=np.int64(0),
    )
    assert_matches(model, {"x": normal(3, 5)}, device=device)


def test_nodes_may_come_in_any_order(device):
    model = parse("g (float[2] x) => (z) { z = Add(y, x) y = Neg(w) w = Abs(x) }")
    assert tl.compile(model, device=device)([-1.0, 2.0]).tolist() == [-2, 0]


def test_all_unsupported_operators_are_listed_at_once():
    model = parse(
        """g (bool c, float[2] x) => (y) {
            a = com.example.First(x)
            b = com.microsoft.BeamSearch(a)
            y = If(c) <then_branch = t () => (float[2] r) { r = Nonsense(b) },
                       else_branch = e () => (float[2] r) { r = local.Missing(b) }>
        }"""
    )
    with pytest.raises(
        tl.CompileError, match=r"Nonsense, com\.example\.First, \S*BeamSearch, local\.Missing.*loop"
    ):
        tl.compile(model)


def test_sizes_stay_short_through_many_layers_that_slice_and_broadcast(make_device):
    layers = "".join(
        f"a{n} = Slice(x{n}, one, last) b{n} = Pad(a{n}, pads) x{n + 1} = Add(b{n}, y) "
        for n in range(30)
    )
    constants = {"one": [1], "last": [-1], "pads": [0, 2]}
    model = parse(f"g (float[n] x0, float[m] y) => (x30) {{ {layers} }}", **constants)
    calls = ({"x0": normal(40), "y": normal(size)} for size in (1, 40))
    assert_matches(model, *calls, device=make_device("reference"))


SQUEEZE = """shape = Shape(x) size = Gather(shape, last) unit = Equal(size, one)
    rows = If(unit) <then_branch = a () => (p) { p = Squeeze(x, last) },
                     else_branch = b () => (q) { q = Identity(x) }>"""


def test_branches_of_different_rank_that_the_graph_takes_either_of(device):
    text = f"g (float[b, 4, t] x) => (y) {{ {SQUEEZE} e = Exp(rows) y = Flatten(e) }}"
    model = parse(text, last=[-1], one=[1])
    assert_matches(model, {"x": normal(3, 4, 1)}, {"x": normal(3, 4, 2)}, device=device)


@pytest.mark.parametrize(
    ("rest", "reason"), [("Gemm(rows, w)", "Gemm node"), ("MatMul(rows, w)", "declared rank")]
)
def test_a_branch_that_the_graph_cannot_take_fails_only_the_calls_that_choose_it(rest, reason, cpu):
    text = f"g (float[b, 4, t] x) => (float[b, 2] y) {{ {SQUEEZE} y = {rest} }}"
    model = parse(text, last=[-1], one=[1], w=normal(4, 2))
    assert_matches(model, {"x": normal(3, 4, 1)}, device=cpu)
    with pytest.raises(tl.InputError, match=f"cannot take: .*{reason}"):
        tl.compile(model, device=cpu)(normal(3, 4, 4))


def test_an_output_of_no_fixed_rank_is_refused():
    model = parse(f"g (float[b, t] x) => (rows) {{ {SQUEEZE} }}", last=[-1], one=[1])
    with pytest.raises(tl.CompileError, match=r"different ranks .* export the model with"):
        tl.compile(model)


@pytest.mark.parametrize(
    ("start", "step", "end"),
    [
        ("SequenceEmpty()", "SequenceInsert(s, row)", "ConcatFromSequence<axis=1, new_axis=1>(t)"),
        ("SequenceEmpty()", "SequenceInsert(s, part)", "ConcatFromSequence<axis=0>(t)"),
        ("SequenceConstruct(x)", "SequenceInsert(s, part, zero)", "SequenceAt(t, two)"),
        (
            "SequenceConstruct(x, x)",
            "SequenceInsert(s, part, last)",
            "ConcatFromSequence<axis=0>(t)",
        ),
        ("SplitToSequence(x)", "SequenceErase(s, last)", "ConcatFromSequence<axis=1>(t)"),
        ("SplitToSequence(x, two)", "SequenceInsert(s, part, i)", "ConcatFromSequence<axis=0>(t)"),
        ("SplitToSequence<keepdims=0>(x)", "SequenceErase(s)", "SequenceLength(t)"),
    ],
)
def test_a_loop_carries_a_sequence(start, step, end, device):
    model = parse(
        f"""g (int64 count, float[n, 3] x) => (y) {{
            first = {start}
            t = Loop(count, , first) <body =
              b (int64 i, bool on, seq(float[]) s) => (bool go, seq(float[]) next) {{
                go = Identity(on)
                row = Gather(x, i)
                upto = Range(zero, i, one)
                part = Gather(x, upto)
                next = {step}
            }}>
            y = {end}
        }}""".replace(
            "float[]", "float[?, ?]" if "row" not in step and "keep" not in start else "float[?]"
        ),
        **{name: np.int64(n) for name, n in {"zero": 0, "one": 1, "two": 2, "last": -1}.items()},
    )
    calls = ({"count": np.array(count), "x": normal(n, 3)} for count, n in ((2, 5), (4, 6)))
    assert_matches(model, *calls, device=device)


def test_sizes_that_share_a_name_need_be_equal_only_where_they_meet(cpu):
    apart = parse("g (float[n] a, float[n] b) => (y) { y = Concat<axis=0>(a, b) }")
    assert_matches(apart, {"a": normal(2), "b": normal(3)}, device=cpu)
    added = tl.compile(parse("g (float[n] a, float[n] b) => (y) { y = Add(a, b) }"), device=cpu)
    assert added.inputs["a"] == added.inputs["b"] == added.outputs["y"] == tl.Spec("n")


def test_a_merged_decoder_takes_an_empty_cache_in_its_first_step(cpu):
    model = parse(
        """g (float[n, 4] hidden, float[n, 1] mask, float[n, 2] past, bool cached) => (y) {
            y = If(cached) <then_branch = a () => (float[n, 2] p) { p = Mul(past, mask) },
                            else_branch = b () => (float[n, 4] h) { h = Mul(hidden, mask) }>
        }"""
    )
    common = {"hidden": normal(5, 4), "mask": normal(5, 1)}
    calls = [common | {"past": normal(n, 2), "cached": np.array(n > 0)} for n in (0, 5, 3)]
    assert_matches(model, *calls[:2], device=cpu)
    with pytest.raises(tl.InputError, match="input 'past' has n = 3, but another has 5"):
        tl.compile(model, device=cpu)(calls[2])
