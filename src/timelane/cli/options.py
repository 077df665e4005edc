"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..runtime.loading import Favour as Preference
from ..scheduler.ir.program import Precision as Level
from . import arrays

Model = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx, .tlm or .pt2 file, or hf:owner/name/file.")
]
Inputs = Annotated[
    list[str] | None,
    Argument(
        metavar="INPUTS",
        help="An .npy file for each input in order, an .npz file of them by name, NAME=FILE.npy, "
        "or NAME=VALUE in JSON. With none, the inputs are random.",
    ),
]
Sizes = Annotated[
    list[str] | None,
    Option(
        "--size",
        metavar="NAME=N",
        help=f"The value of a named size. Otherwise a batch is {arrays.DEFAULT_BATCH}, "
        f"and any other size {arrays.DEFAULT_SIZE}. Repeatable.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=AxB", help="Set the sizes of one input at once. Repeatable."),
]
Fill = Annotated[bool, Option("--random", help="Make the inputs that are not given at random.")]
Seed = Annotated[int, Option(min=0, help="The seed of random inputs.")]
FunctionName = Annotated[
    str | None, Option("--function", "-f", metavar="NAME", help="Which function of the module.")
]
Kind = Annotated[Literal["cpu", "gpu", "sync", "reference"], Option(help="The kind of device.")]
Adapter = Annotated[
    str | None,
    Option(metavar="NAME", help="A part of the GPU's name.", show_default="the best hardware"),
]
Lanes = Annotated[
    int | None, Option(min=1, help="How many lanes.", show_default="one for each core")
]
TracePath = Annotated[
    Path | None,
    Option("--trace", help="Record a trace: a page if this ends in .html, else JSON for Perfetto."),
]
Favour = Annotated[Preference, Option(help="What to prefer when ordering kernels.")]
Precision = Annotated[
    Level | None,
    Option(
        help="How exact matmuls, convolutions and attention must be. Lower is faster.",
        show_default="highest, or a .tlm file's own",
    ),
]
Trusted = Annotated[
    bool, Option("--trusted", help="Load a .pt2 file even if that can run its author's code.")
]
