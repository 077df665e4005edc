"""`InferenceSession`."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import timelane as tl

from ..support.internals import cached_property
from .binding import IOBinding, OrtValue
from .options import CPU, RunOptions, SessionOptions, other_providers
from .outline import ModelMetadata, NodeArg
from .runner import Runner

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
Names = Sequence[str] | None

installed_settings: list[dict[str, Any]] = []
"""The `precision` and `device` of each `install` that is in force, with the latest last."""


class InferenceSession:
    """A model, with the methods of onnxruntime's session. Runs from many threads batch.

    The constructor returns once the model is checked, and the first run waits for its kernels.
    `precision` and `device` are those of `tl.compile`, and by default those of `install`.
    """

    _binding_type = IOBinding
    _wrap: Any = OrtValue.ortvalue_from_numpy

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        source, options = checked_source(path_or_bytes), sess_options or SessionOptions()
        self._adopt(source, options, Runner(source, options, settings_from(kwargs)))
        _warn_of_others(providers)
        self._runner.load.wait_until_checked()

    def _adopt(self, source: str | bytes, options: SessionOptions, runner: Runner) -> None:
        # Libraries read these three of the real session.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options
        self._runner = runner

    @cached_property
    def module(self) -> tl.Module:
        """The model as a `tl.Module`, whose calls can be awaited. It blocks until that is ready."""
        return self._runner.load.module()

    def run(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs with these names, or with None, all of them."""
        return self._runner.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once, and later call `callback(outputs, user_data, error)` on another thread.

        `error` is empty after a success. The input arrays must not change until then.
        """
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = self._runner.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work, name="timelane-run-async").start()

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        outputs = self._runner.run(output_names, input_dict_ort_values, run_options)
        return list(map(self._wrap, outputs))

    def io_binding(self) -> IOBinding:
        return self._binding_type(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding.run_with(lambda names, feed: self._runner.run(names, feed, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._runner.outline.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._runner.outline.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None can be fed: to Timelane an initializer is a constant."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._runner.outline.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: Any = None) -> None:
        _warn_of_others(providers)

    def disable_fallback(self) -> None:
        """It has no effect, since there is one provider."""

    enable_fallback = disable_fallback


def checked_source(path_or_bytes: object) -> str | bytes:
    if isinstance(path_or_bytes, str | os.PathLike):
        return os.fsdecode(path_or_bytes)
    if not isinstance(path_or_bytes, bytes):
        raise TypeError(f"a model is a path or bytes, but got {type(path_or_bytes).__name__}")
    return path_or_bytes


def settings_from(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """For `tl.compile`. Other keywords are ignored, as onnxruntime ignores those that it lacks."""
    own = {name: keywords[name] for name in ("precision", "device") if name in keywords}
    return next(reversed(installed_settings), {}) | own


def _warn_of_others(providers: Providers) -> None:
    """As onnxruntime does for a provider that it was built without."""
    if others := other_providers(providers):
        warnings.warn(f"{', '.join(others)} is not available: using {CPU}", stacklevel=3)
