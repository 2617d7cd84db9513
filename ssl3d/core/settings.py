"""Typed, frozen settings, and the part of them that identifies a result."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from ssl3d.core.errors import BadInput, unknown


class Unhashed:
    """The mark of a setting that cannot change the result: `Annotated[int, Unhashed]`."""


class Derived:
    """The mark of a setting that planning fills in, and that the reference therefore leaves out."""


class NotAList(BadInput):
    """A setting that takes a list was given a single value."""


class Settings(BaseModel):
    """The base class of all settings. Declare them beside the component that they configure."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    revision: ClassVar[int] = 1
    """The version of the code. Raise it when the same settings come to give another result."""
    as_before: ClassVar[Mapping[str, Any]] = {}
    """For settings added after a release: the value at which each stays out of the identity."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate users' values. Errors name the key, which stands under the dotted `prefix`."""
        if not isinstance(values, Mapping):
            example = f"{prefix}.{next(iter(cls.model_fields))}"
            raise BadInput(
                f"'{prefix}' is a group of settings, not a value. Set one of them, like {example}."
            )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise cls._explain(error.errors()[0], prefix) from None

    @classmethod
    def check_keys(cls, values: Mapping[str, Any]) -> None:
        """Refuse a misspelt key before its absence is mistaken for another fault."""
        for key in values:
            if key not in cls.model_fields:
                raise unknown("setting", key, [*cls.model_fields, *cls.dotted_keys()])

    @classmethod
    def _explain(cls, problem: ErrorDetails, prefix: str) -> BadInput:
        parents = [prefix] if prefix else []
        key = ".".join([*parents, *(part for part in problem["loc"] if isinstance(part, str))])
        if problem["type"] == "extra_forbidden":
            return unknown("setting", key, (".".join([*parents, name]) for name in cls.dotted_keys()))
        if problem["type"] == "missing":
            return BadInput(f"The setting '{key}' is required. Give it as {key}=VALUE.")
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            return BadInput(f"{reason}.")
        kind = NotAList if problem["type"] in ("list_type", "tuple_type") else BadInput
        return kind(f"Bad value {problem['input']!r} for '{key}'. {reason}.")

    @classmethod
    def dotted_keys(cls) -> list[str]:
        keys = []
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                keys += [f"{name}.{key}" for key in field.annotation.dotted_keys()]
            elif name != "name":
                keys.append(name)
        return keys

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def dump(self) -> dict[str, Any]:
        """Return every value, as plain JSON data that `parse` accepts."""
        return self.model_dump(mode="json", serialize_as_any=True)

    def identity(self) -> dict[str, Any]:
        """Return all values that change the result, resolved, so that a new default is a new identity."""
        identity: dict[str, Any] = {"revision": self.revision}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if Unhashed not in field.metadata and (name, value) not in self.as_before.items():
                identity[name] = _identity_of(value)
        return identity


def _identity_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _identity_of(item) for key, item in value.items()}
    return value.identity() if isinstance(value, Settings) else value


def digest(*values: Any) -> str:
    """Return a short, stable hash of JSON data and of the identities of settings."""
    text = json.dumps(values, sort_keys=True, default=lambda settings: settings.identity())
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def derive_seed(*values: Any) -> int:
    """Return a seed for the random stream that `values` name, independent of every other."""
    return int(digest(*values), 16)
