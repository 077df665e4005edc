"""Random views and writes: each program matches NumPy or is refused, and is never wrong."""

import random

import numpy as np

import timelane as tl
from helpers.oracle import agree

MAKERS = (
    """
{a}.T; {a}[::-1]; {a}[1:]; {a}[..., ::2]; {a}[0]; {a}[None]; {a}[...]; {a}[k]; {a}[..., k]; {a}[[0]]
{a}.reshape(-1); {a}.ravel(); {a}.flatten(); {a}.reshape({a}.shape); {a}.reshape(1, -1); {a}.copy()
{a}.squeeze(); np.flip({a}); np.split({a}, 1)[0]; np.atleast_2d({a}); np.moveaxis({a}, 0, -1)
{a}.astype({a}.dtype); {a}.astype({a}.dtype, copy=False); tl.asarray({a}); +{a}; {a} + 0
np.einsum('...', {a}); np.take({a}, 0, 0); np.roll({a}, 0); np.pad({a}, 0); np.tile({a}, 1)
np.diff({a}, 0); np.clip({a}, None, None); np.round({a}); np.broadcast_to({a}, {a}.shape)
np.broadcast_arrays({a}, {a})[0]; np.concatenate([{a}]); {a}.sum(()); np.unstack({a})[0]; {a}[k:]
np.repeat({a}, 1, 0); np.diag({a}); np.nan_to_num({a}); np.where(True, {a}, 0); {a}.max(())
tl.cond(k > 0, lambda v: v, lambda v: v, {a}); tl.while_loop(lambda v: k < 0, lambda v: v, {a})
""".replace("\n", ";")
    .strip(";")
    .split(";")
)
WRITES = (
    """
{a} += 1; {a}[0] = 50; {a}[...] *= 2; {a}[k] += 7; {a}[{a} > 20] = -1; {a}.fill(3); {a}.sort()
np.negative({a}, out={a}); {a}[::-1] = {a}; {a}[..., -1] = {b}.sum(); {a}[[0, 0]] += 1
""".replace("\n", ";")
    .strip(";")
    .split(";")
)


def write_program(seed):
    choices, names = random.Random(seed), ["a0"]
    lines = ["def fn(x, k):", "a0 = x * 2"]
    for step in range(choices.randint(2, 5)):
        picks = {"a": choices.choice(names), "b": choices.choice(names)}
        if step and choices.random() < 0.6:
            lines.append(choices.choice(WRITES).format(**picks).strip())
        else:
            names.append(f"a{len(names)}")
            lines.append(f"{names[-1]} = {choices.choice(MAKERS).format(**picks).strip()}")
    return "\n    ".join([*lines, f"return {', '.join(names)}"])


def outcome(seed, device):
    text, names = write_program(seed), {"np": np, "tl": tl}
    exec(text, names)
    arguments = np.arange(12).reshape(3, 4), np.int64(1)
    try:
        names["fn"](*arguments)
    except (IndexError, TypeError, ValueError):
        return "invalid"
    try:
        agree(names["fn"], arguments, [arguments], device)
    except tl.CompileError:
        return "refused"
    except Exception as error:
        error.add_note(text)
        raise
    return "matched"


def test_a_write_under_a_live_view_matches_numpy_or_is_refused(make_device):
    device = make_device("sim")
    outcomes = [outcome(seed, device) for seed in range(400)]
    assert outcomes.count("matched") > 4 * outcomes.count("refused") > 0
