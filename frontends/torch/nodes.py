"""What the nodes of an exported graph say."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...support.internals.torch_export import arguments_of, torch


def operator_name(function: Any) -> str:
    """The same for a function of torch, a method of a tensor, and each overload of their op."""
    return str(getattr(getattr(function, "overloadpacket", function), "__name__", ""))


def calls_in(exported: Any) -> Iterator[Any]:
    """With those in the bodies of branches and loops."""
    for module in exported.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def input_nodes(exported: Any) -> list[Any]:
    """The caller's inputs, less those that the export took for constants."""
    nodes = exported.graph.find_nodes(op="placeholder")
    return [
        node
        for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True)
        if spec.kind.name == "USER_INPUT" and not hasattr(spec.arg, "value")
    ]


def input_examples(exported: Any) -> list[Any]:
    return [node.meta["val"] for node in input_nodes(exported)]


def output_names(exported: Any) -> list[str]:
    """As for a traced function: the keys of a dict, the fields of a named tuple, or numbers."""

    def paths(tree: Any, name: str) -> list[str]:
        if isinstance(tree, list | tuple):
            tree = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
        if not isinstance(tree, Mapping):
            return [name or "output"]
        start = f"{name}." if name else "output" if 0 in tree else ""
        return [each for key, item in tree.items() for each in paths(item, f"{start}{key}")]

    layout, specs = exported.call_spec.out_spec, exported.graph_signature.output_specs
    names = paths(layout.unflatten(range(layout.num_leaves)), "")
    returned = (spec.arg for spec in specs if spec.kind.name == "USER_OUTPUT")
    pairs = zip(names, returned, strict=False)
    return [name for name, result in pairs if getattr(result, "value", 0) is not None]


def squeezed_sizes(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Any]:
    """If a call is a `squeeze`, the sizes that it drops where they are 1, by their axes."""
    if name not in ("squeeze", "squeeze_", "squeeze_copy") or not getattr(
        args and args[0], "ndim", 0
    ):
        return {}
    shape = args[0].shape
    given = args[1:] or [kwargs.get("dim", kwargs.get("axis", range(len(shape))))]
    axes = (axis for each in given for axis in ([each] if isinstance(each, int) else each))
    return {axis: shape[axis] for axis in axes}


def training_operator(exported: Any) -> str | None:
    """The name of one that drops elements or learns statistics, as in training."""
    for node in calls_in(exported):
        given = arguments_of(node)
        is_training = any(given.get(flag) for flag in ("train", "training", "use_input_stats"))
        has_effect = any(map(given.get, ("p", "dropout", "running_mean", "lower")))
        if (is_training and has_effect) or given.get("dropout_p"):
            return operator_name(node.target)
    return None
