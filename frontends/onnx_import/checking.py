"""Checks a model as a whole before any of it is imported, and puts nodes in order."""

import graphlib
import heapq
from collections.abc import Collection, Iterable, Sequence

import onnx

from ...errors import CompileError
from .node import OPERATORS
from .reading import nested_nodes, subgraphs
from .schemas import domain_of, name_of, opsets_of, schema_of

OLDEST_OPSET = 7
MAX_NODES = 200_000
"""How many nodes a model may have, once each call of a function is replaced by its body."""

FunctionKey = tuple[str, str, str]


def called(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain_of(each), each.name, each.overload): each for each in model.functions}


def check_model(model: onnx.ModelProto, lowered: Collection[str] = ()) -> None:
    """`lowered` names operators that the caller has lowerings for."""
    opsets, functions = opsets_of(model), local_functions(model)
    bodies = {key: list(nested_nodes(each.node)) for key, each in functions.items()}
    main = list(nested_nodes(model.graph.node))
    _check_opset(opsets, main)
    _check_size(main, bodies)
    parts = [(main, opsets)]
    parts += [(bodies[key], opsets | opsets_of(each)) for key, each in functions.items()]
    missing = {
        name_of(node)
        for nodes, versions in parts
        for node in {called(node): node for node in nodes}.values()
        if called(node) not in functions and not _can_run(node, versions)
    }.difference(lowered)
    if missing:
        ways = {_way_out(name): None for name in sorted(missing)}
        raise CompileError(
            f"the model uses unsupported operators: {', '.join(sorted(missing))}. {' '.join(ways)}"
        )


def _way_out(name: str) -> str:
    if name.startswith("com.microsoft.nchwc."):
        return (
            "onnxruntime lays a model out for one CPU at its highest level of optimisation: load "
            "the original, or save it at the level ORT_ENABLE_EXTENDED."
        )
    if name.endswith(("BeamSearch", "GreedySearch", ".Sampling")):
        return "Export the decoder by itself, and loop over its steps in Python."
    if name.startswith("com.microsoft."):
        return "Load the model as it was before onnxruntime's tools rewrote it."
    return (
        "Export the model without those steps, or cut it before them with `outputs=`, and do "
        "them in NumPy."
    )


def _check_opset(opsets: dict[str, int], nodes: Sequence[onnx.NodeProto]) -> None:
    newest = onnx.defs.onnx_opset_version()
    opset = opsets.get("", newest)

    def meanings(version: int) -> list[int | None]:
        return [getattr(schema_of(node, {"": version}), "since_version", None) for node in nodes]

    # An older opset will do if the operators in use have not changed since.
    if (
        not opsets
        or opset > newest
        or (opset < OLDEST_OPSET and meanings(opset) != meanings(OLDEST_OPSET))
    ):
        raise CompileError(
            f"the model uses ONNX opset {opsets.get('')}, but Timelane reads {OLDEST_OPSET} to "
            f"{newest}, which is the newest that the installed onnx package knows"
        )


def _can_run(node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
    if (schema := schema_of(node, opsets)) is None:
        return False
    has_body = schema.has_function or schema.has_context_dependent_function
    if has_body or name_of(node) in OPERATORS:
        return True
    from onnx.reference import ops

    try:
        ops.load_op(schema.domain, node.op_type, opsets[schema.domain])
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def _check_size(
    main: Sequence[onnx.NodeProto], bodies: dict[FunctionKey, list[onnx.NodeProto]]
) -> None:
    calls = {key: set(map(called, nodes)) & bodies.keys() for key, nodes in bodies.items()}
    sizes: dict[FunctionKey, int] = {}

    def size_of(nodes: Iterable[onnx.NodeProto]) -> int:
        return min(sum(1 + sizes.get(called(node), 0) for node in nodes), MAX_NODES + 1)

    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = size_of(bodies[key])
    except graphlib.CycleError as error:
        raise CompileError(f"the function {error.args[1][0][1]!r} calls itself") from None
    if size_of(main) > MAX_NODES:
        raise CompileError(f"the model has more than {MAX_NODES} nodes")


def names_read(node: onnx.NodeProto) -> set[str]:
    """The names from around `node` that it, or a graph within it, reads."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {output.name for output in graph.output}.union(*map(names_read, graph.node))
        own = {each.name for each in (*graph.input, *graph.initializer)}
        names |= inner - own.union(*(each.output for each in graph.node))
    return names - {""}


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """`nodes`, each after those that it reads from, and otherwise as they came."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output}
    needs = {
        number: {makers[name] for name in names_read(node) if name in makers}
        for number, node in enumerate(nodes)
    }
    if all(maker < number for number, needed in needs.items() for maker in needed):
        return list(nodes)
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise CompileError(
            f"the graph is cyclic: {node.output[0]!r}, of a {node.op_type} node, depends on itself"
        ) from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        number = heapq.heappop(ready)
        sorter.done(number)
        ordered.append(nodes[number])
    return ordered
