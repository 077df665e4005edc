"""How the time to compile grows with the number of operations. Linear growth gives a ratio near 1.

    python benchmarks/compile_time.py

It times tracing, scheduling and making VM code, on the "reference" device. Machine code is left
out, because a kernel is compiled once however often it is used.
"""

import time

import numpy as np

import timelane as tl

SIZES = (1_000, 10_000)
WEIGHT = np.eye(8, dtype=np.float32)


def elementwise_chain(x, count):
    for number in range(count // 2):
        x = np.tanh(x + number)
    return x


def layers(x, count):
    for _ in range(count // 5):
        x = np.tanh(x @ WEIGHT) + x
        x = x - x.max(1, keepdims=True)
    return x


def wide_fan(x, count):
    return np.concatenate([np.cumsum(x + number, 1) for number in range(count // 2)])


def writes_in_place(x, count):
    x = x.copy()
    for number in range(count // 3):
        x[:, number % 8] = x[:, (number + 1) % 8] + 1
    return x


def distinct_sizes(x, count):
    return sum(np.cumsum(x[number:], 0).sum(0) for number in range(count // 4))


def branches(x, count):
    for _ in range(count // 5):
        x = tl.cond(x.sum() > 0, lambda v: v - 1, lambda v: v * 2, x)
    return x


def host_calls(x, count):
    for _ in range(count // 2):
        x = tl.host_call(np.negative, x + 1, result=tl.Spec(x.shape))
    return x


def seconds(program, count, device):
    started = time.process_time()
    tl.compile(lambda x: program(x, count), tl.Spec(("n", 8)), device=device)
    return time.process_time() - started


PROGRAMS = (
    elementwise_chain,
    layers,
    wide_fan,
    writes_in_place,
    distinct_sizes,
    branches,
    host_calls,
)


def main():
    print(f"{'program':<20}{SIZES[0]:>9} ops{SIZES[1]:>9} ops   ratio per op")
    with tl.Device("reference") as device:
        for program in PROGRAMS:
            small, large = (seconds(program, count, device) for count in SIZES)
            ratio = (large / SIZES[1]) / (small / SIZES[0])
            print(
                f"{program.__name__:<20}{small:>11.2f} s{large:>11.2f} s{ratio:>15.2f}", flush=True
            )


if __name__ == "__main__":
    main()
