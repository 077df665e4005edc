"""What `timelane inspect` says about a module."""

from ...frontends.onnx_import.fallback import fallback_operators
from ...scheduler.ir.program import Program, walk
from ..calls.signature import Signature
from .display import counted, print_table, printable, show_bytes, show_sizes, show_type
from .plan import ASSUMED_SIZE, Plan


def print_module(source: Program) -> None:
    ops = (op for function in source.functions.values() for op in walk(function.body))
    weights = {id(op.attrs["value"]): op.attrs["value"] for op in ops if op.name == "constant"}
    state = [array for array in source.globals.values() if array is not None]
    rows = [
        ("weights", show_bytes(sum(array.nbytes for array in weights.values()))),
        ("state", show_bytes(sum(array.nbytes for array in state)) if state else "none"),
        ("fallback ops", ", ".join(fallback_operators(source)) or "none"),
    ]
    print_table(rows, "<<")


def print_function(name: str, signature: Signature, plan: Plan, sizes: dict[str, int]) -> None:
    print(f"\nfunction {printable(name)}")
    sides = {"input": signature.inputs, "output": signature.outputs}
    rows = [
        (side, label, show_type(spec.dtype, spec.shape))
        for side, specs in sides.items()
        for label, spec in specs.items()
    ]
    print_table(rows, "<<<", "  ")
    waves = [wave for region in plan.regions for wave in region.waves]
    counts = {"region": len(plan.regions), "wave": len(waves), "dispatch": sum(map(len, waves))}
    slab = show_bytes(max((region.slab_bytes for region in plan.regions), default=0))
    print(f"  schedule: {', '.join(counted(count, noun) for noun, count in counts.items())}")
    print(printable(f"  largest slab: {slab} {conditions(plan, sizes)}".rstrip()))


def conditions(plan: Plan, sizes: dict[str, int]) -> str:
    given = [show_sizes(sizes)] * bool(sizes)
    assumed = [f"sizes that depend on the data taken as {ASSUMED_SIZE}"] * plan.assumed
    return f"with {' and '.join(given + assumed)}" if given or assumed else ""
