"""Random programs with state and carries, each with a twin that runs on plain NumPy."""

import copy

import numpy as np

import timelane as tl

ROWS, WIDTH = 6, 48


class PlainState:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value.copy()

    def set(self, value):
        self.value = np.array(value)


def _ordered_sum(array, axis):
    """Changes if any position along `axis` is lost, doubled or out of place."""
    moved = np.moveaxis(array, axis, -1)
    return (moved * (np.arange(moved.shape[-1]) + 1)).sum()


def table(x, index, state):
    rows = state.get()
    rows[index] += x.sum(0)
    state.set(rows)
    return _ordered_sum(state.get(), 0)


def total(x, index, state):
    state.set(state.get() * 3 % 1009 + x.sum())
    return state.get()


def looped(x, index, state):
    def body(left):
        rows = state.get()
        rows[left] += x.sum() + left
        state.set(rows)
        return left - 1

    tl.while_loop(lambda left: left > 0, body, index % ROWS)
    return _ordered_sum(state.get(), 0)


STATES = {
    table: np.ones((ROWS, WIDTH), np.int64),
    total: np.array(7, np.int64),
    looped: np.zeros((ROWS, 2), np.int64),
}
CARRIES = {
    "rows": (("a", WIDTH), 0, lambda x, past: np.concatenate([past, x])),
    "columns": ((WIDTH, "b"), 1, lambda x, past: np.concatenate([past, x.T], 1)),
    "heads": ((2, "c", 24), 1, lambda x, past: np.concatenate([past, _by_head(x)], 1)),
    "firsts": (("d",), 0, lambda x, past: np.concatenate([past, x[:1, 0]])),
    "window": (("e", WIDTH), 0, lambda x, past: np.concatenate([past, x])[-3:]),
    "odd": (("f",), 0, lambda x, past: np.concatenate([past, x[:, 0][x[:, 0] % 2 == 1]])),
    "vector": ((WIDTH,), 0, lambda x, past: past * 5 % 1013 + x.sum(0)),
}
"""The shape of each, the axis on which its order is checked, and its next value."""
CACHES = ["rows", "columns", "heads"]
"""Those that grow by each row of `x`, and so can be cut back together."""


def _by_head(x):
    return x.reshape(x.shape[0], 2, 24).transpose(1, 0, 2)


class StatefulProgram:
    """Takes rows `x` and an `index`. One of `ROWS` or more fails the call, after it has written."""

    def __init__(self, chance):
        self.can_cut = chance.random() < 0.4
        if self.can_cut:
            self._states, self._carries = [], chance.sample(CACHES, chance.randint(1, 3))
        else:
            self._states = chance.sample(list(STATES), chance.randint(0, 3))
            self._carries = chance.sample(list(CARRIES), chance.randint(not self._states, 4))
        self._has_host_call = chance.random() < 0.25

    def __repr__(self):
        names = [each.__name__ for each in self._states] + self._carries
        return " ".join(names + ["host call"] * self._has_host_call)

    def _step(self, states, x, index, *carried):
        seen = [piece(x, index % ROWS, each) for piece, each in zip(self._states, states)]  # noqa: B905
        following = []
        for name, past in zip(self._carries, carried, strict=True):
            _, axis, update = CARRIES[name]
            following.append(update(x, past))
            seen.append(_ordered_sum(following[-1], axis))
        answer = np.stack(seen)
        if self._has_host_call:
            answer = tl.host_call(np.negative, answer, result=tl.Spec((len(seen),), "int64"))
        return answer + tl.asarray(np.zeros(ROWS, np.int64))[index + answer[0] * 0], *following

    def compile(self, device):
        states = [tl.State(STATES[piece]) for piece in self._states]
        specs = [tl.Spec(("new", WIDTH), "int64"), tl.Spec((), "int64")]
        specs += [tl.Spec(CARRIES[name][0], "int64") for name in self._carries]

        def step(*inputs):
            answer, *following = self._step(states, *inputs)
            return {"answer": answer, **dict(zip(self._carries, following, strict=True))}

        carry = {f"inputs{number}": name for number, name in enumerate(self._carries, 2)}
        return tl.compile(step, *specs, device=device, carry=carry or None)

    def twin(self):
        return Twin(self)


class Twin:
    def __init__(self, program):
        self._program = program
        self._states = [PlainState(STATES[piece].copy()) for piece in program._states]
        shapes = (CARRIES[name][0] for name in program._carries)
        self._carried = [
            np.zeros([0 if isinstance(size, str) else size for size in shape], np.int64)
            for shape in shapes
        ]

    @property
    def length(self):
        return self._carried[0].shape[CARRIES[self._program._carries[0]][1]]

    def __call__(self, x, index):
        answer, *self._carried = self._program._step(self._states, x, index, *self._carried)
        return answer

    def fork(self, length=None):
        branch = copy.copy(self)
        branch._states = copy.deepcopy(self._states)
        if length is not None:
            axes = (CARRIES[name][1] for name in self._program._carries)
            pairs = zip(self._carried, axes, strict=True)
            branch._carried = [array.take(range(length), axis) for array, axis in pairs]
        return branch
