"""Small modules that carry something from one call to the next."""

import functools

import numpy as np

import timelane as tl

ROW = 4 * 256


@functools.cache
def decoder(form):
    return tl.compile(form(), carry="auto")


def history(device, **options):
    """Appends rows to its past, and gives the sum of all of them."""

    def step(rows, past):
        present = np.concatenate([past, rows], 1)
        return {"total": present.sum((1, 2)), "present": present}

    specs = tl.Spec(("batch", "new", 256)), tl.Spec(("batch", "old", 256))
    return tl.compile(step, *specs, device=device, carry={"past": "present"}, **options)


def rows(count, value=1, batch=1):
    return np.full((batch, count, 256), value / 256, np.float32)


def counter(device, **options):
    def step(amount, total):
        return {"before": total * 1, "after": total + amount}

    specs = tl.Spec(("n",), "int64"), tl.Spec(("n",), "int64")
    return tl.compile(step, *specs, device=device, carry={"total": "after"}, **options)
