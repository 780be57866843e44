"""`name:version`. Both parts become folder names, so checking them keeps tags in the store."""

from __future__ import annotations

import base64
import os
from dataclasses import dataclass

from corkserve.adapters.names import checked_name


@dataclass(frozen=True)
class Tag:
    """The name of a model or a bundle, and optionally its version."""

    name: str
    version: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_name(self.name, "a model's name or a bundle's"))
        if self.version is not None:
            object.__setattr__(
                self, "version", checked_name(self.version, "a model's version or a bundle's")
            )

    def __str__(self) -> str:
        return self.name if self.version is None else f"{self.name}:{self.version}"

    def __lt__(self, other: Tag) -> bool:
        return (self.name, self.version or "") < (other.name, other.version or "")

    @classmethod
    def from_str(cls, text: str) -> Tag:
        name, colon, version = text.partition(":")
        return cls(name, version if colon else None)

    @classmethod
    def from_taglike(cls, value: Tag | str) -> Tag:
        if not isinstance(value, Tag | str):
            raise TypeError(f"A tag is text such as 'name:latest', not a {type(value).__name__}.")
        return cls.from_str(str(value))


def new_version() -> str:
    return base64.b32encode(os.urandom(10)).decode().lower()
