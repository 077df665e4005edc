"""Stages that are modules."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from ..errors import Cancelled, Overloaded
from ..queues.operation import Operation
from ..queues.pending import Pending
from ..queues.timeline.critical_section import after_unlock, run_locked, schedule
from ..queues.timeline.sites import Site
from ..runtime.calls.call import Call
from ..runtime.calls.entry import Entry
from ..runtime.calls.remote import CALL_TYPES
from ..runtime.calls.signature import Outputs
from ..runtime.module import Module
from .fields import Fields, check_positions, names_of
from .items import Item, Promise
from .options import Stage
from .run import RETRY_SECONDS, Run
from .runners import MapRunner
from .windows import Window
from .work import Delay


class ModuleRunner(MapRunner):
    """Calls a module. If another follows, that gets the call before it has finished."""

    def __init__(self, run: Run, window: Window, stage: Stage, module: Module, site: Site) -> None:
        has_state = bool(module.loaded.entry(stage.function).groups)
        # A later call would get to the state before the retry of an earlier one.
        width = 1 if has_state and stage.retries else stage.workers or window.size
        super().__init__(run, window, stage, width, run.ordered and (has_state or width == 1))
        self._module, self._site = module, site
        self._unsubmitted: deque[Item] = deque()
        self._is_submitting = False
        self._promises: set[Operation] = set()
        """The calls of an earlier module that items in hand are still waiting for."""

    def update_meter(self) -> None:
        # Calls in flight share the lanes, so one is enough to keep the stage busy.
        is_busy = len(self._active) > len(self._promises)
        self._meter.note(
            is_busy, not self._active and self._window.is_held_up and self._has_seen_all()
        )

    def _start(self, item: Item) -> None:
        if item.promises and not (promise := item.promises[-1].call).is_settled:
            self._promises.add(promise)
            promise.watch(1, partial(self._promise_kept, promise))
        self._unsubmitted.append(item)
        if not self._is_submitting:
            after_unlock(self._submit_all)
            self._is_submitting = True

    def _promise_kept(self, promise: Operation, error: BaseException | None) -> None:
        self._promises.discard(promise)
        self.update_meter()

    def _submit_all(self) -> None:
        """Without the lock, as a call may compile. One thread at a time, which keeps the order."""
        try:
            item: Item | None = self._unsubmitted.popleft()
        except IndexError:  # The run has stopped.
            return
        while item is not None:
            current: Item = item
            try:
                item = self._submit(current)
            except Overloaded:
                run_locked(self._postpone, current)
                return
            except BaseException as error:
                item = run_locked(self._end_at_once, current, None, error)

    def _next_to_submit(self) -> Item | None:
        while self._unsubmitted and not self._run.stopped:
            item = self._unsubmitted.popleft()
            if item.index < self._window.cutoff:
                return item
            self._vacate(item)
        self._is_submitting = False
        return None

    def _end_at_once(self, item: Item, result: Any, error: BaseException | None) -> Item | None:
        self._tried(item, result, error)
        return self._next_to_submit()

    def _postpone(self, item: Item) -> None:
        """The device is full. `_is_submitting` stays set meanwhile, so that no item overtakes."""
        self._unsubmitted.appendleft(item)
        Delay(self._run, RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        if (item := self._next_to_submit()) is not None:
            self._unsubmitted.appendleft(item)
            after_unlock(self._submit_all)

    def _submit(self, item: Item) -> Item | None:
        """Gives the item to submit next."""
        loaded, stage, run = self._module.loaded, self._stage, self._run
        entry = loaded.entry(stage.function)
        waker = run.waker() if entry.has_host_calls else None
        # The arrays are the pipeline's own, so the call borrows them, and waits for its memory.
        inputs = _arguments(item.value, self.fields, entry)
        # The fields that it takes may not be those that the last call is to give.
        wait = Pending(item.promises[-1].call) if item.promises and self.fields.take else None
        options = waker, None, wait, stage.priority, stage.timeout
        make = partial(CALL_TYPES[entry.is_remote], loaded, entry, inputs, *options)
        call = run.context.copy().run(make)
        call.site = self._site
        promised = (
            self.fields.merged(item.value, _promised(call, entry))
            if self._chains(item, entry)
            else None
        )
        if promised is not None and self._is_consumed():
            call.keep_on_device()
        return run_locked(self._launch, item, call, promised)

    def _chains(self, item: Item, entry: Entry) -> bool:
        """Whether the next stage can have the result before it exists."""
        following, into = self.following, self.fields.into
        # Only a result that is final can be promised, and only the host can cut up an array.
        if not isinstance(following, ModuleRunner) or self._stage.retries:
            return False
        has_several = len(entry.signature.output_names) > 1
        if into is None:
            return has_several or following.fields == Fields()
        return not isinstance(item.value, list) and (has_several or isinstance(into, str))

    def _is_consumed(self) -> bool:
        """Whether only the next module sees the result, which so need never leave its device."""
        following = self.following
        return (
            isinstance(following, ModuleRunner)
            and self.fields.into is following.fields.into is None
        )

    def _merged(self, item: Item, result: Any) -> Any:
        """The item with its result, and with the fields that earlier calls have given by now."""
        merged = self.fields.merged(item.value, result)
        if self.fields.into is None or not item.promises:
            return merged
        calls = [each.call for each in item.promises]
        return {name: _redeemed(field, calls) for name, field in merged.items()}

    def _launch(self, item: Item, call: Call, promised: Any) -> Item | None:
        if self._run.stopped:
            return None
        call.submit()
        if promised is None:
            _Flight(self._run, call, partial(self._hand_over, item, call))
        else:
            _Flight(
                self._run, call, partial(run_locked, self._passed_on, item, call, item.promises)
            )
            item.value, item.promises = promised, (*item.promises, Promise(call, self._meter.name))
            self.following.offer(item)
        return self._next_to_submit()

    def _hand_over(self, item: Item, call: Call) -> None:
        """Without the lock, as outputs may have labels to look up."""
        for earlier, stage in item.promises:
            if earlier.error is not None:
                run_locked(self._pass_failure, item, earlier.error, stage)
                return
        result, error = None, call.error
        try:
            if error is None:
                result = self._merged(item, call.signature.pack(call.hand_over()))
        except BaseException as raised:
            error = raised
        run_locked(self._tried, item, result, error)

    def _pass_failure(self, item: Item, error: BaseException, stage: str) -> None:
        """An earlier module has failed, after it had passed the item on. The error is its own."""
        if not self._run.stopped:
            self._fail(item, error, stage)
            self.following.offer(item)
            self._vacate(item)

    def _passed_on(self, item: Item, call: Call, earlier: tuple[Promise, ...]) -> None:
        if not self._run.stopped:
            if all(each.call.error is None for each in earlier):
                self._meter.count(self._active[item], call.error is None, call.error)
            self._vacate(item)

    def _vacate(self, item: Item) -> None:
        del self._active[item]
        self._failures.pop(item, None)
        self.pump()

    def clear(self) -> None:
        super().clear()
        self._unsubmitted.clear()


class _Flight:
    """A submitted call, as work of the run. Once it has settled, `then` runs without the lock."""

    def __init__(self, run: Run, call: Call, then: partial[None]) -> None:
        self._run, self._call, self._then = run, call, [then]
        run.work[self] = run.calls[call] = None
        if call.is_settled:
            schedule(self._settled)
        else:
            call.watch(1, self._settled)

    def _settled(self, error: BaseException | None = None) -> None:
        after_unlock(self._go_on)
        self._run.calls.pop(self._call, None)
        self._run.retire(self)

    def _go_on(self) -> None:
        if self._then:  # After Ctrl-C, this may be called twice.
            self._then.pop()()

    def stop(self) -> None:
        self._call.fail(Cancelled(f"the pipeline of the {self._call.label()} was left"))


def _promised(call: Call, entry: Entry) -> Any:
    """What `call` will give, with a `Pending` in the place of each array."""
    pending, names = Pending(call), entry.signature.output_names
    return Outputs([pending[name] for name in names], names) if len(names) > 1 else pending


def _redeemed(field: Any, calls: list[Operation]) -> Any:
    """The field with arrays in the place of what `_promised` gave for any of `calls`."""
    if isinstance(field, Outputs):
        return Outputs([_redeemed(each, calls) for each in field], tuple(field.keys()))
    if isinstance(field, Pending) and field.operation in calls:
        return field.operation.outcome(field.path)
    return field


def _arguments(item: Any, fields: Fields, entry: Entry) -> tuple[Any, ...]:
    """Fields, outputs and named tuples go by name if they name the inputs, and else by position."""
    values = fields.arguments(item)
    if is_whole := len(values) == 1:
        if not isinstance(values[0], tuple):
            return values
        values = values[0]
    names = names_of(values) if is_whole else fields.take
    inputs, required = entry.signature.input_names, entry.signature.required_names
    if names and set(required) <= set(names) <= set(inputs) and len(set(names)) == len(names):
        return (dict(zip(names, values, strict=True)),)
    check_positions(names_of(values), inputs if len(values) == len(inputs) else required, "input")
    return values
