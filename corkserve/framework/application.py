"""All that there is to serve: the runners, and the HTTP routes that lead to the first of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from corkserve.configuration.declared import Declared
from corkserve.framework.codecs.base import Codec
from corkserve.runners.description import RunnerDescription, callers_first


@dataclass(frozen=True)
class Route:
    path: str
    method: str  # Of the entry runner.
    # Called only where HTTP is spoken, so that workers do not load the validators.
    make_codec: Callable[[], Codec]
    doc: str | None = None
    wants_request: bool = False  # The method is given the HTTP request, through its context.


@dataclass(frozen=True)
class Application:
    entry: RunnerDescription
    routes: Sequence[Route]
    description: str | None = None
    on_deployment: Sequence[Callable[[], Any]] = ()  # Run once, before any worker starts.
    notices: Sequence[str] = ()

    @property
    def runners(self) -> list[RunnerDescription]:
        return callers_first(self.entry)

    def declared(self) -> list[Declared]:
        return [
            Declared(
                runner.name,
                runner.config,
                {name: m.batching for name, m in runner.methods.items() if not m.is_internal},
                runner.kind,
                [name for name, method in runner.methods.items() if method.layout is not None],
            )
            for runner in self.runners
        ]
