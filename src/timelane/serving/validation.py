"""Checks a request against its schema. An option that we do not apply is refused by name."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from .json_reader import Place
from .pacing import pace
from .refusals import unsupported

MAX_ITEMS = 10_000
"""Messages, parts of a message, inputs or outputs."""

NoEffect = Mapping[str, tuple[Any, ...]]
Name = Annotated[str, Field(max_length=1024)]
"""A string that an answer or an error may quote."""


class Schema(BaseModel, strict=True):
    """A JSON object. A member that is null counts as left out."""

    no_effect: ClassVar[NoEffect] = {}
    """Options that we lack, with the values that ask for nothing. Many clients always send them."""
    ignored: ClassVar[tuple[str, ...]] = ()
    """Options that change no answer, whatever their value."""
    item_schemas: ClassVar[Mapping[str, type["Schema"]]] = {}
    """For each field that is a list of objects, which may be too long to check in one call."""
    unread: ClassVar[Place | None] = None
    """Where the request has tensor data."""

    @classmethod
    def asks_for_nothing(cls, name: str, given: Mapping[str, Any]) -> bool:
        """Whether the option `name`, which is no field, can be left out with the same answer."""
        return name in cls.ignored or given[name] in cls.no_effect.get(name, ())

    @classmethod
    def taken_from(cls, members: dict[str, Any]) -> Self:
        """It empties `members`, so that only the result holds what they were."""
        request = cls.model_validate(members)
        members.clear()
        return request

    @model_validator(mode="before")
    @classmethod
    def _without_idle_options(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = _fields_of(cls), {}
        for name, value in given.items():
            if value is None:
                continue
            if name in known:
                kept[name] = value
            elif not cls.asks_for_nothing(name, given):
                raise unsupported(name)
        return kept


class Unchecked(Schema):
    """A JSON object whose schema depends on what it holds."""

    members: Any

    @model_validator(mode="before")
    @classmethod
    def _without_idle_options(cls, given: Any) -> Any:
        return {"members": given} if isinstance(given, dict) else given


@functools.cache
def _fields_of(schema: type[Schema]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


S = TypeVar("S", bound=Schema)


async def validate_in_pieces(schema: type[S], content: Any) -> S:
    if isinstance(content, dict):
        for field, item_schema in schema.item_schemas.items():
            if isinstance(items := content.get(field), list):
                await _validate_in_place(item_schema, items)
    return schema.model_validate(content)


async def _validate_in_place(schema: type[Schema], items: list[Any]) -> None:
    for index, item in enumerate(items[:MAX_ITEMS]):
        await pace()
        try:
            items[index] = schema.model_validate(item)
        except ValidationError:
            return  # The check of the whole request meets it again, and says where it is.
