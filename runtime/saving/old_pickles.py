"""Keeps the pickles of release 0.1 loadable.

They hold the IR's own objects, and name each class by the module that it had then. Today's pickles
of a module hold only the .tlm format and the state.
"""

import sys
from types import ModuleType

from ...frontends.capture.spec import Spec
from ...frontends.numpy_api.helpers import HostFunction
from ...frontends.numpy_api.state import State
from ...scheduler.compile import Options
from ...scheduler.ir.dims import Apply, Expr, Symbol
from ...scheduler.ir.program import Block, Function, Handle, Op, Program, TensorType, Value
from ..calls.signature import Outputs
from ..profiling.report import DispatchTime

_OLD_HOMES: dict[str, tuple[type, ...]] = {
    "frontends.helpers": (HostFunction,),
    "frontends.spec": (Spec,),
    "frontends.state": (State,),
    "runtime.signature": (Outputs,),
    "runtime.tracing.report": (DispatchTime,),
    "scheduler.dims": (Apply, Expr, Symbol),
    "scheduler.ir": (Block, Function, Handle, Op, Program, TensorType, Value),
    "scheduler.pipeline": (Options,),
}


def register_old_names() -> None:
    """Make each old name importable. `pickle.loads` has no other hook for a class that moved."""
    for home, classes in _OLD_HOMES.items():
        name = f"timelane.{home}"
        module = sys.modules.setdefault(name, ModuleType(name))
        for each in classes:
            setattr(module, each.__name__, each)
