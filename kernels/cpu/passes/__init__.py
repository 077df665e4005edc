"""The CPU's own passes. They need no LLVM, and the reference device runs what they make too."""

from ....scheduler.options import Lowering, OwnPasses, Pass


def _passes() -> OwnPasses:
    """A process that finds its schedule in the cache imports none of these."""
    from ...passes.halves import read_halves_in_place
    from ...passes.reductions import split_reductions
    from ...passes.vectors import sum_vector_products
    from .blocks import form_blocks
    from .chain import chain_rows
    from .convolutions import lower_convolutions
    from .distribute import distribute
    from .narrow import narrow_matmuls
    from .ordering import limit_argsorts, select_extremes
    from .pack import pack_weights
    from .planes import stored_axis
    from .precision import allow_int8, mark_precision

    return OwnPasses(
        rewrite=(
            Pass("allow-int8", "flow", allow_int8),
            # Early, because the matmuls that it makes may be narrowed.
            Pass("convolutions", "flow", lower_convolutions),
            Pass("halves", "flow", read_halves_in_place),
            Pass("narrow", "flow", narrow_matmuls, optimises=True),
            Pass("vector-products", "flow", sum_vector_products, optimises=True),
        ),
        prepare=(
            # After `guard`, which has checked that the part to keep lies within the line.
            Pass("top-k", "flow", select_extremes, optimises=True),
            Pass("limit-argsorts", "flow", limit_argsorts),
            Pass("split-reductions", "flow", split_reductions, optimises=True),
            Pass("pack", "flow", pack_weights),
            Pass("precision", "flow", mark_precision),
        ),
        tile=(
            Pass("distribute", "flow", distribute),
            Pass("chain", "flow", chain_rows, optimises=True),
            Pass("blocks", "flow", form_blocks, optimises=True),
        ),
        stored_axis=stored_axis,
    )


CPU_LOWERING = Lowering("cpu", _passes)
