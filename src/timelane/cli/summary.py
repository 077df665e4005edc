"""What `timelane inspect` says about a module."""

import re
from typing import Any

import numpy as np

from ..frontends.onnx_import.fallback import fallback_operators
from ..runtime.calls.signature import Signature
from ..scheduler.ir.program import Program, walk
from .display import counted, print_table, printable, show_bytes, show_sizes, show_type
from .plan import ASSUMED_SIZE, Plan


def describe_module(source: Program) -> dict[str, Any]:
    ops = (op for function in source.functions.values() for op in walk(function.body))
    weights = {id(op.attrs["value"]): op.attrs["value"] for op in ops if op.name == "constant"}
    return {
        "weight_bytes": sum(array.nbytes for array in weights.values()),
        "state_bytes": sum(array.nbytes for array in source.globals.values() if array is not None),
        "precision": source.precision,
        "fallback_ops": fallback_operators(source),
        "metadata": dict(source.of_kind("public")[0].attrs.get("metadata", ())),
        "functions": {},
    }


def describe_function(signature: Signature, plan: Plan, sizes: dict[str, int]) -> dict[str, Any]:
    waves = [wave for region in plan.regions for wave in region.waves]
    sides = {"inputs": signature.inputs, "outputs": signature.outputs}
    return {
        **{
            side: [{"name": n, "dtype": s.dtype.name, "shape": s.shape} for n, s in specs.items()]
            for side, specs in sides.items()
        },
        "schedule": {
            "regions": len(plan.regions),
            "waves": len(waves),
            "dispatches": sum(map(len, waves)),
        },
        "largest_slab_bytes": max((region.slab_bytes for region in plan.regions), default=0),
        "sizes": sizes,
        "assumes_sizes": bool(plan.assumed),
    }


def print_summary(module: dict[str, Any]) -> None:
    rows = [
        ("weights", show_bytes(module["weight_bytes"])),
        ("state", show_bytes(module["state_bytes"]) if module["state_bytes"] else "none"),
        ("precision", module["precision"]),
        ("fallback ops", ", ".join(module["fallback_ops"]) or "none"),
    ]
    print_table(rows, "<<")
    for name, function in module["functions"].items():
        print(f"\nfunction {printable(name)}")
        tensors = [
            (side, each["name"], show_type(np.dtype(each["dtype"]), map(_readable, each["shape"])))
            for side in ("input", "output")
            for each in function[f"{side}s"]
        ]
        print_table(tensors, "<<<", "  ")
        counts = map(counted, function["schedule"].values(), ("region", "wave", "dispatch"))
        print(f"  schedule: {', '.join(counts)}")
        slab = show_bytes(function["largest_slab_bytes"])
        given = conditions(function["sizes"], function["assumes_sizes"])
        print(printable(f"  largest slab: {slab} {given}".rstrip()))


def _readable(size: int | str) -> int | str:
    """A formula with calls within calls tells a person nothing. --json has it."""
    return "?" if re.search(r"\([^)]*\(", str(size)) else size


def conditions(sizes: dict[str, int], assumed: bool) -> str:
    parts = [show_sizes(sizes)] if sizes else []
    if assumed:
        parts.append(f"sizes that depend on the data taken as {ASSUMED_SIZE}")
    return f"with {' and '.join(parts)}" if parts else ""
