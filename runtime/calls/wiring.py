"""Where a scheduled function's arguments come from, and where its results go."""

from collections.abc import Mapping

from ...queues.memory.storage import Storage
from ...scheduler.ir.carry import Variable
from ...scheduler.ir.program import Array, Function
from .signature import Signature


class Wiring:
    """A call has its *state*, which is a store's variables and then the segments of its caches, and
    the inputs that are `Signature.passed`.
    """

    def __init__(
        self, function: Function, signature: Signature, first: Mapping[str, Array], variables: int
    ) -> None:
        """`first` has each `tl.State`. A store has `variables` of those and carried ones in all."""
        attrs, count = function.attrs, len(signature.argument_names)
        self.arguments = [Storage(0) for value in function.body.arguments if value.is_tensor]
        """Stand for the real ones in a dry run."""
        self.variables = variables
        self.from_state = {
            position: len(first) + position - count
            for position in range(count, len(self.arguments))
        }
        self.state_size = max(variables, max(self.from_state.values(), default=-1) + 1)
        self.from_inputs = {position: index for index, position in enumerate(signature.passed)}
        self.globals = {name: (at, array.nbytes) for at, (name, array) in enumerate(first.items())}
        """The number and the size of each."""

        self.output_count = len(signature.output_names)
        carried = enumerate((Variable(*each) for each in attrs.get("variables", ())), len(first))
        self.replaced = {at: each.result for at, each in carried if each.result is not None}
        """From the number of a carried variable to the result that is its next memory."""
        self.owned: tuple[int, ...] = attrs.get("owned", ())
        """The arguments that are written in place, and are the last results."""
        self.dtypes = [value.dtype for value in function.body.ops[-1].operands if value.is_tensor]
        self.is_carrying = "variables" in attrs
