"""A module whose state tells exactly which calls have taken effect, and whether one is torn."""

import numpy as np

import timelane as tl

ROWS = 8
NUMBER, VECTOR = tl.Spec((), "int64"), tl.Spec(("n",), "float32")


def bookkeeping_module(device, width=64, host=lambda value: value):
    """Each function but "read" adds its amount to one row of a table, in place, and to a total.

    "one" is a single small submission. "heavy" also takes an array, which makes it as large as
    that. "loop" goes round once for each unit of its amount. "hosted" passes its amount through
    `host`, after it has written.
    """
    table, total = tl.State(np.zeros((ROWS, width), np.int64)), tl.State(np.int64(0))

    def add(row, amount):
        rows = table.get()
        rows[row] += amount
        table.set(rows)
        total.set(total.get() + amount)
        return total.get()

    def heavy(row, amount, x):
        return add(row, amount), np.cumsum(np.tanh(x))

    def loop(row, amount):
        tl.while_loop(lambda left: left > 0, lambda left: (add(row, 1), left - 1)[1], amount)
        return total.get()

    def hosted(row, amount):
        after = add(row, amount)
        return after + tl.host_call(host, after * 0 + amount, result=NUMBER) * 0

    pair = [NUMBER, NUMBER]
    functions = {
        "one": (add, pair),
        "heavy": (heavy, [*pair, VECTOR]),
        "loop": (loop, pair),
        "hosted": (hosted, pair),
        "read": (lambda: (total.get(), table.get()), []),
    }
    return tl.compile(functions, device=device)


def total_of(read):
    """The total in a result of "read", which must not be torn."""
    total, table = read
    assert (table == table[:, :1]).all() and table[:, 0].sum() == total, "the state is torn"
    return int(total)
