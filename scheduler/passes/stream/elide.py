"""Drops the waits that other waits imply, across branches, loops, calls and globals.

Every timepoint is a join of *atoms*, held as a bit set; the immediate timepoint is the empty set.
Each atom *covers* those that must have been reached, without failing, for it to be reached.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...ir.op_rules import is_time
from ...ir.program import CONTROL, LOOPS, Block, Function, Op, Program, Value, replace_uses
from ...ir.verifier import callees_first
from ..flow.prune import remove_dead
from .timepoints import join

_CARRY_FAILURE = ("alloca", "execute", "host_call")
"""These are skipped when their wait fails. A dealloca is not, so it covers nothing."""

_Source = str | tuple[str, int]
"""A global, or an argument of a private function."""


@dataclass(frozen=True)
class _Summary:
    """One result of a function, in terms of the positions of its arguments."""

    form: int
    joins: list[int] | None
    """The arguments that it is exactly the join of, if it is no more than that."""
    covers: list[int]


def elide_timepoints(program: Program) -> None:
    # Assume that everything passed or stored is immediate, and retract that until it holds.
    pending: set[_Source] = set()
    while True:
        known = len(pending)
        summaries: dict[str, dict[int, _Summary]] = {}
        analyses = [_Analysis(each, summaries, pending) for each in callees_first(program)]
        if len(pending) == known:
            break
    for analysis in analyses:
        analysis.rewrite()


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def _times(values: list[Value]) -> list[int]:
    return [slot for slot, value in enumerate(values) if is_time(value)]


class _Analysis:
    def __init__(
        self, function: Function, summaries: dict[str, dict[int, _Summary]], pending: set[_Source]
    ) -> None:
        self._function = function
        self._summaries = summaries
        self._pending = pending
        self._atoms: list[Value] = []
        self._numbers: dict[Value, int] = {}
        self._covered: dict[int, int] = {}
        self._form: dict[Value, int] = {}
        self._waits: dict[Op, dict[int, int]] = {}
        """For each operation, what each of its timepoint operands still has to wait for."""

        arguments = function.body.arguments
        for slot in _times(arguments):
            if function.kind == "public" or (function.name, slot) in pending:
                self._make_atom(arguments[slot], 0)
            else:
                self._form[arguments[slot]] = 0
        awaited = self._block(function.body, 0)
        forms = {slot: self._form[arguments[slot]] for slot in _times(arguments)}
        summaries[function.name] = {}
        for slot, form in self._waits[function.body.ops[-1]].items():
            implied = self._closure(form) | awaited
            parts = [at for at, argument in forms.items() if argument & form]
            exact = sum(forms[at] for at in parts) == form
            covers = [at for at, argument in forms.items() if argument & implied]
            summaries[function.name][slot] = _Summary(form, parts if exact else None, covers)

    def _make_atom(self, value: Value, covered: int) -> None:
        if value not in self._numbers:
            self._numbers[value] = len(self._atoms)
            self._atoms.append(value)
        self._covered[self._numbers[value]] = covered
        self._form[value] = 1 << self._numbers[value]

    def _below(self, form: int) -> int:
        covered = 0
        for atom in _bits(form):
            covered |= self._covered[atom]
        return covered

    def _closure(self, form: int) -> int:
        return form | self._below(form)

    def _block(self, block: Block, awaited: int) -> int:
        """Given what the host has seen reached before `block`, gives what it has seen after."""
        for op in block.ops:
            forms = {slot: self._form[op.operands[slot]] for slot in _times(op.operands)}
            everything = 0
            for form in forms.values():
                everything |= form
            if op.name == "timepoint.join":
                self._form[op.result] = everything
                continue
            waits = {slot: form & ~self._below(form) & ~awaited for slot, form in forms.items()}
            self._waits[op] = waits
            if op.name in ("await", "timepoint.export"):
                awaited |= self._closure(everything)
            elif op.name == "if":
                awaited = self._branch(op, awaited)
            elif op.name in LOOPS:
                self._loop(op, awaited)
            elif op.name == "call":
                self._call(op)
            elif op.name == "select" and waits:
                self._merge(op.result, [(form, awaited) for form in waits.values()])
            elif op.name == "global.store" and any(waits.values()):
                self._pending.add(op.attrs["name"])
            else:
                stored = op.name == "global.load" and op.attrs["name"] not in self._pending
                for result in filter(is_time, op.results):
                    if stored or op.name == "timepoint.immediate":
                        self._form[result] = 0
                    else:
                        self._make_atom(
                            result, self._closure(everything) * (op.name in _CARRY_FAILURE)
                        )
        return awaited

    def _merge(self, value: Value, choices: list[tuple[int, int]]) -> None:
        """`value` is one of `choices`: each a form, and what had been awaited on the way to it."""
        (left, left_awaited), (right, right_awaited) = choices
        if left == right:
            self._form[value] = left
        else:
            left, right = self._closure(left) | left_awaited, self._closure(right) | right_awaited
            self._make_atom(value, left & right)

    def _branch(self, op: Op, awaited: int) -> int:
        after = [self._block(arm, awaited) for arm in op.regions]
        for slot in _times(op.results):
            yielded = [self._waits[arm.ops[-1]][slot] for arm in op.regions]
            self._merge(op.results[slot], list(zip(yielded, after, strict=True)))
        return after[0] & after[1]

    def _loop(self, op: Op, awaited: int) -> None:
        (body,) = op.regions
        skip = op.name == "while"
        first = {slot: self._waits[op][slot + skip] for slot in _times(op.results)}
        covered: dict[int, int] = {}
        """For the timepoints that turn out to change: what they cover in every iteration."""

        def assume(values: list[Value]) -> None:
            for slot, form in first.items():
                if slot in covered:
                    self._make_atom(values[slot], covered[slot])
                else:
                    self._form[values[slot]] = form

        before = None
        while covered != before:
            before = dict(covered)
            assume(body.arguments)
            after = self._block(body, awaited)
            for slot, form in first.items():
                following = self._waits[body.ops[-1]][slot + skip]
                if slot in covered or following != form:
                    so_far = covered.get(slot, self._closure(form) | awaited)
                    covered[slot] = so_far & (self._closure(following) | after)
        assume(op.results)

    def _call(self, op: Op) -> None:
        name, waits = op.attrs["callee"], self._waits[op]
        self._pending.update((name, slot) for slot, form in waits.items() if form)
        earlier: dict[int, Value] = {}
        for slot, summary in self._summaries[name].items():
            result = op.results[slot]
            parts = {waits[at] for at in summary.joins or ()} - {0}
            if summary.joins is not None and len(parts) <= 1:
                self._form[result] = sum(parts)
            elif earlier.setdefault(summary.form, result) is not result:
                self._form[result] = self._form[earlier[summary.form]]
            else:
                covered = 0
                for at in summary.covers:
                    covered |= self._closure(waits[at])
                self._make_atom(result, covered)

    def rewrite(self) -> None:
        replacements: dict[Value, Value] = {}
        self._rewrite(self._function.body, replacements)
        replace_uses(self._function.body, replacements)
        remove_dead(self._function.body)

    def _rewrite(self, block: Block, replacements: dict[Value, Value]) -> None:
        ops: list[Op] = []
        for op in block.ops:
            waits = self._waits.get(op, {})
            if op.name == "await" and not any(waits.values()):
                replacements.update(zip(op.results, op.operands, strict=False))
                continue
            for slot, form in waits.items():
                op.operands[slot] = join([self._atoms[atom] for atom in _bits(form)], ops)
            if op.name in CONTROL:
                for region in op.regions:
                    self._rewrite(region, replacements)
            ops.append(op)
        block.ops = ops
