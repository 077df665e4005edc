"""Reads `carry=`, and knows the names that exporters give a decoder's cache."""

import re
from collections.abc import Mapping
from typing import Literal

from ..errors import InputError
from ..scheduler.ir.carry import Pairs, is_flag, named_inputs, named_outputs, pairs_of, refusal
from ..scheduler.ir.program import Function, Program, Value

Carry = Mapping[str, str] | Literal["auto"] | None
Wanted = Pairs | Literal["auto"]

PAST_FLAG = "use_cache_branch"
"""The input with which optimum's merged decoders choose between a first step and a later one."""
_PAST = re.compile(r"past(?:_key_values?)?(?![a-z])(.*)", re.DOTALL)
_PRESENT = re.compile(r"presents?(?:_key_values?)?(?![a-z])(.*)", re.DOTALL)


def checked_carry(carry: object) -> Wanted:
    if carry is None:
        return ()
    if isinstance(carry, str) and carry == "auto":
        return "auto"
    if isinstance(carry, Mapping) and all(isinstance(n, str) for n in (*carry, *carry.values())):
        return tuple(carry.items())
    raise InputError(f'carry= takes "auto" or a dict of input name -> output name, not {carry!r}')


def with_carry(program: Program, wanted: Wanted) -> Program:
    """Mark what the default function carries. A saved module that carries already keeps that."""
    function = program.default_function
    if not wanted:
        return program
    if carried := function.attrs.get("carry"):
        if wanted != "auto" and dict(wanted) != dict(carried):
            raise refusal(function, f"this module was saved with carry={dict(carried)}")
        return program
    function.attrs["carry"] = pairs = _guessed(function) if wanted == "auto" else wanted
    flag = named_inputs(function).get(PAST_FLAG)
    if flag is not None and is_flag(flag) and PAST_FLAG not in dict(pairs):
        function.attrs["past_flag"] = PAST_FLAG
    pairs_of(function)
    return program


def _guessed(function: Function) -> Pairs:
    outputs = named_outputs(function)
    by_words = {words: name for name in outputs if (words := _words(_PRESENT, name)) is not None}
    # Unless it is given names, PyTorch's exporter calls an output after the op that makes it.
    by_source = {_extended(value): name for name, value in outputs.items()}
    pairs = tuple(
        (name, by_words.get(words, by_source.get(value)))
        for name, value in named_inputs(function).items()
        if (words := _words(_PAST, name)) is not None
    )
    if not any(output is not None for _, output in pairs):
        raise refusal(function, 'no input named "past..." has an output named "present..."')
    # What a decoder makes of its encoder's output is set once. Any other input stays an input.
    return tuple(
        (name, output)
        for name, output in pairs
        if output is not None or "encoder" in name or "cross" in name
    )


def _words(pattern: re.Pattern[str], name: str) -> tuple[str, ...] | None:
    match = pattern.fullmatch(name)
    return None if match is None else tuple(re.findall(r"[^._]+", match[1]))


def _extended(value: Value) -> Value | None:
    from ..scheduler.ir.indexing import under_casts

    concat = under_casts(value).made_by("concat")
    return None if concat is None else under_casts(concat.operands[0])
