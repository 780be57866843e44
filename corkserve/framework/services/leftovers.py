"""Notices for what a service's class has from BentoML, but will fail here or have no effect."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from corkserve.framework.services.dependencies import Dependency
from corkserve.framework.services.inspection import members_of
from corkserve.framework.services.method import ApiMethod

_REAL_MEMBERS = ("_bentoml_sdk.method", "_bentoml_sdk.service.dependency")  # Their modules.


def leftover_notices(service_name: str, cls: type) -> Iterator[str]:
    members = members_of(cls)
    dependencies = {name for name, each in members.items() if isinstance(each, Dependency)}
    for name, member in members.items():
        label = f"{service_name}.{name}"
        if _is_from_real_bentoml(member):
            yield (
                f"{label} is made by the real BentoML, and has no effect in a service of "
                "corkserve. Take its decorator, or depends, from corkserve."
            )
        is_batchable = isinstance(member, ApiMethod) and member.batchable
        context = member.signature.context_parameter if is_batchable else None
        for owner, attribute in _attributes_read(member) if context or dependencies else ():
            if owner == context and attribute in ("request", "response"):
                yield (
                    f"{label} uses {owner}.{attribute}, but a batch has no one caller's. "
                    "Use it in a method that is not batchable, and call this one from there."
                )
            elif owner in dependencies and attribute == "client_url":
                yield (
                    f"{label} uses {owner}.client_url, which is not supported: a dependency has no "
                    "HTTP routes. Call its API methods, or serve it apart and use its URL."
                )


def _is_from_real_bentoml(member: Any) -> bool:
    marks = vars(member) if inspect.isfunction(member) else ()  # A hook has one.
    is_hook = any(mark.startswith("__bentoml_") for mark in marks)
    return is_hook or type(member).__module__ in _REAL_MEMBERS


def _attributes_read(member: Any) -> list[tuple[str, str]]:
    """Each `a.b` in a method's own code."""
    function = member.function if isinstance(member, ApiMethod) else member
    if not inspect.isfunction(function):
        return []
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not {"request", "response", "client_url"} & set(code.co_names):
        return []
    pairs = itertools.pairwise(dis.get_instructions(code))
    # From Python 3.13, one instruction may load two variables, and then `argval` is both names.
    found = (
        (first.argval[-1] if isinstance(first.argval, tuple) else first.argval, second.argval)
        for first, second in pairs
        if second.opname == "LOAD_ATTR" and first.opname != "LOAD_CONST"
    )
    return list(dict.fromkeys(found))
