"""Takes over the sessions of the real onnxruntime, as they are made.

Libraries import its classes by name, subclass them and test for them, perhaps before `install`. So
the classes stay, and their constructors are replaced. A new object gets a class that has ours
between the library's and onnxruntime's, or if Timelane refuses the model, stays just what it was.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import timelane as tl

from ..support.internals.patching import replace
from ..support.protobuf import encode
from .binding import IOBinding
from .options import CPU, SessionOptions, other_providers
from .runner import RunnerWithReserve, log, title_of
from .session import InferenceSession, Providers, checked_source, settings_from

_PROBE_SHAPE = (1, 1, 1, 1, 1, 1, 1)
"""No real weight has it."""


class TakenSession(InferenceSession):
    _runner: RunnerWithReserve

    def get_overridable_initializers(self) -> list[Any]:
        return list(self._runner.outline.overridable)

    def set_providers(self, providers: Providers = None, provider_options: Any = None) -> None:
        if (others := other_providers(providers)) or self._runner.has_moved:
            reserve = self._runner.reserve(f"it asks for {', '.join(others)}")
            reserve.set_providers(providers, provider_options)
            self._runner.has_moved = True

    def get_providers(self) -> Any:
        return self._current().get_providers()

    def get_provider_options(self) -> Any:
        return self._current().get_provider_options()

    def _current(self) -> Any:
        return self._runner.reserve("it has moved") if self._runner.has_moved else super()


class RealRuntime:
    def __init__(self, package: Any) -> None:
        self._package = package
        self._construct_session = package.InferenceSession.__init__
        self._construct_binding = package.IOBinding.__init__
        self.fail = package.capi.onnxruntime_pybind11_state.Fail
        wrap = {"_wrap": staticmethod(package.OrtValue.ortvalue_from_numpy)}
        self._binding_type = type("IOBinding", (IOBinding, package.IOBinding), wrap)
        methods = dict(inspect.getmembers(package.InferenceSession, inspect.isfunction))
        lacking = {
            name: _on_reserve(name)
            for name in methods
            if not name.startswith("_") and not hasattr(TakenSession, name)
        }
        mentioned = {name for method in methods.values() for name in method.__code__.co_names}
        lacking["__getattr__"] = _private_getter(mentioned)
        self._session_type = type(
            "InferenceSession",
            (TakenSession, package.InferenceSession),
            {**wrap, **lacking, "_binding_type": self._binding_type},
        )

    def take_over(self, undo: ExitStack) -> None:
        replace(undo, self._package.InferenceSession, "__init__", self._session_constructor())
        replace(undo, self._package.IOBinding, "__init__", self._binding_constructor())

    def session(self, source: str | bytes, options: Any) -> Any:
        """A real one, on the CPU."""
        session = object.__new__(self._package.InferenceSession)
        self._construct_session(session, source, self._real_options(options), [CPU])
        return session

    def _real_options(self, options: Any) -> Any:
        if not isinstance(options, SessionOptions):
            return options
        real = self._package.SessionOptions()
        real.optimized_model_filepath = options.optimized_model_filepath
        real.enable_profiling = options.enable_profiling
        for key, value in options.config_entries.items():
            real.add_session_config_entry(key, value)
        return real

    def _session_constructor(self) -> Callable[..., None]:
        @functools.wraps(self._construct_session)
        def construct(
            session: Any,
            path_or_bytes: Any,
            sess_options: Any = None,
            providers: Providers = None,
            provider_options: Any = None,
            **kwargs: Any,
        ) -> None:
            source = checked_source(path_or_bytes)
            options = sess_options or self._package.SessionOptions()
            try:
                runner = self._runner(source, sess_options, providers, kwargs)
            except (tl.CompileError, tl.OutOfMemory) as error:
                log.warning("%s stays on onnxruntime: %s", title_of(source), error)
            else:
                session.__class__ = _mixed(session.__class__, self._session_type)
                session._adopt(source, options, runner)  # noqa: SLF001
                return
            options = self._real_options(sess_options)
            self._construct_session(session, source, options, providers, provider_options, **kwargs)

        return construct

    def _runner(
        self, source: str | bytes, given: Any, providers: Providers, keywords: dict[str, Any]
    ) -> RunnerWithReserve:
        if others := other_providers(providers):
            raise tl.CompileError(f"it asks for {', '.join(others)}")
        if hasattr(given, "has_providers") and given.has_providers():
            raise tl.CompileError("its options add a provider")
        runner = RunnerWithReserve(source, given or SessionOptions(), settings_from(keywords), self)
        is_opaque = isinstance(given, self._package.SessionOptions)
        if is_opaque and self._replaces_weights(given, runner.outline.initializers):
            runner.load.abandon()
            raise tl.CompileError("its options replace some of its weights")
        runner.load.wait_until_checked()
        return runner

    def _replaces_weights(self, options: Any, names: Sequence[str]) -> bool:
        """Real options cannot be asked. So they are tried on a model that gives out its weights."""
        if not names:
            return False
        try:
            weights = self.session(_probe_model(names), options).run(None, {})
        except Exception:  # It has many kinds for a weight that does not fit, with no common base.
            return True
        return any(weight.shape != _PROBE_SHAPE for weight in weights)

    def _binding_constructor(self) -> Callable[..., None]:
        def construct(binding: Any, session: Any) -> None:
            if isinstance(session, InferenceSession):
                binding.__class__ = _mixed(binding.__class__, self._binding_type)
                IOBinding.__init__(binding, session)
            else:
                self._construct_binding(binding, session)

        return construct


def _probe_model(names: Sequence[str]) -> bytes:
    """An ONNX model with no nodes, whose outputs are its initializers: one uint8 for each name."""
    tensor = b"".join(encode(1, size) for size in _PROBE_SHAPE) + encode(2, 2) + encode(9, b"\0")
    output = encode(2, encode(1, encode(1, 2)))
    graph = b"".join(
        encode(5, tensor + encode(8, name)) + encode(12, encode(1, name) + output)
        for name in map(str.encode, names)
    )
    return encode(1, 8) + encode(8, encode(2, 17)) + encode(7, encode(2, b"probe") + graph)


def _on_reserve(name: str) -> Callable[..., Any]:
    def method(session: Any, *args: Any, **kwargs: Any) -> Any:
        reserve = session._runner.reserve(f"`{name}` was called")  # noqa: SLF001
        return getattr(reserve, name)(*args, **kwargs)

    return method


def _private_getter(mentioned: set[str]) -> Callable[..., Any]:
    """For code that reads the real session's private attributes, or calls its methods unbound."""

    def get(session: Any, name: str) -> Any:
        if not name.startswith("_") or name.startswith("__") or name not in mentioned:
            raise AttributeError(f"{type(session).__name__!r} object has no attribute {name!r}")
        return getattr(session._runner.reserve(f"`{name}` was read"), name)  # noqa: SLF001

    return get


@functools.cache
def _mixed(own: Any, taken: Any) -> Any:
    """`own`, a real class or a library's subclass of it, with `taken` under its methods."""
    if issubclass(taken, own):
        return taken

    def reduce(instance: object) -> tuple[Any, ...]:
        """A subclass that can be pickled is stored under its own name."""
        return object.__new__, (own,), instance.__getstate__()

    members: dict[str, Any] = {"__module__": own.__module__}
    if own.__reduce__ is object.__reduce__:
        members["__reduce__"] = reduce
    return own if issubclass(own, taken) else type(own.__name__, (own, taken), members)
