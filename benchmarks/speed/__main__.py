"""python -m benchmarks.speed [ROW ...] [--rounds N] [--publish]"""

import argparse
import asyncio

from . import arrays, decoder, encoders, machine, report, vision

ROWS = {
    "callers": encoders.many_callers,
    "one": encoders.one_caller,
    "corpus": encoders.corpus,
    "tiny": arrays.tiny,
    "decoding": decoder.decoding,
    "resnet": vision.resnet,
    "quantised": encoders.quantised,
    "chain": arrays.chain,
}


async def run(names, rounds):
    return [result for name in names async for result in ROWS[name](rounds)]


def main():
    parser = argparse.ArgumentParser(description="Time Timelane beside its peers.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; or all")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each finalist")
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' table and chart")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    if options.publish and options.rows:
        parser.error("--publish needs every row, from one run")

    before = machine.measure()
    results = asyncio.run(run(options.rows or ROWS, max(options.rounds, 2)))
    text = report.tables(results, before.best_of(machine.measure()))
    print(text)
    if options.publish:
        report.publish(text, results)


main()
