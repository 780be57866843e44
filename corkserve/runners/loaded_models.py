"""Which model versions this process has. Whatever loads a model says so here."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

_tags: dict[str, None] = {}
_latest: dict[str, str] = {}
_declared: WeakKeyDictionary[type, list[Callable[[], object]]] = WeakKeyDictionary()


def add(tag: str) -> None:
    """`tag` is "name:version"."""
    _tags[tag] = None


def add_latest(name: str, version: str) -> None:
    """The code has asked for a model's `latest`, so it may depend on that, loaded or not."""
    _latest[name] = version


def declare(owner: type, find: Callable[[], object]) -> None:
    """A class has an attribute that names a model, which may be read only in some request."""
    _declared.setdefault(owner, []).append(find)


def of_instance(instance: object) -> list[str]:
    """All tags so far, with those of the models that the instance's classes name."""
    for owner in type(instance).__mro__:
        for find in _declared.get(owner, ()):
            find()
    return sorted(_tags)


def latest() -> dict[str, str]:
    return dict(_latest)
