"""python -m benchmarks.speed [ROW ...] [--rounds N] [--avx2] [--saved] [--publish]"""

import argparse
import asyncio
import pickle

from . import arrays, decoder, encoders, machine, models, report, vision
from .peers import WORK

ROWS = {
    **{name: models.row(model) for name, model in models.MODELS.items()},
    "callers": encoders.many_callers,
    "one": encoders.one_caller,
    "corpus": encoders.corpus,
    "tiny": arrays.tiny,
    "decoding": decoder.decoding,
    "resnet": vision.resnet,
    "quantised": encoders.quantised,
    "chain": arrays.chain,
}


def folder():
    """Where the latest results of each row are."""
    return WORK.parent / ("speed-avx2" if machine.is_held_to_avx2() else "speed")


async def run(names, rounds):
    folder().mkdir(parents=True, exist_ok=True)
    for name in names:
        results = [result async for result in ROWS[name](rounds)]
        (folder() / name).write_bytes(pickle.dumps(results))


def saved(names):
    paths = (folder() / name for name in names)
    return [result for path in paths if path.exists() for result in pickle.loads(path.read_bytes())]


def main():
    parser = argparse.ArgumentParser(description="Time Timelane beside its peers.")
    about = f"of {', '.join(ROWS)}; or models; or all"
    parser.add_argument("rows", nargs="*", metavar="ROW", help=about)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each finalist")
    about = "rewrite the docs' tables and chart, with the latest results of every row"
    parser.add_argument("--publish", action="store_true", help=about)
    about = "race the models' AVX2 code against OpenVINO's, on a CPU that has AVX-512"
    parser.add_argument("--avx2", action="store_true", help=about)
    parser.add_argument(
        "--saved", action="store_true", help="time nothing; give the latest results"
    )
    options = parser.parse_args()
    groups = {"models": models.MODELS}
    names = [name for row in options.rows or ROWS for name in groups.get(row, [row])]
    if unknown := set(names) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    if options.avx2:
        if options.publish or not set(names) <= set(models.MODELS):
            parser.error("--avx2 is for rows of the models, and does not publish")
        machine.hold_to_avx2()

    before = machine.measure()
    if not options.saved:
        asyncio.run(run(names, max(options.rounds, 2)))
    limits = before.best_of(machine.measure())
    print(report.tables(saved(names), limits))
    if options.publish:
        report.publish(report.tables(saved(ROWS), limits), saved(ROWS))


if __name__ == "__main__":
    main()
