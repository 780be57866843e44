"""`depends`: one service's handle on another."""

from __future__ import annotations

from typing import Any, TypeVar, cast

from corkserve.exceptions import ConfigurationError

T = TypeVar("T")


def depends(on: type[T]) -> T:
    """Declare, as a class attribute, another service that this one calls.

    In a server the other service runs in workers of its own. Outside one it is a plain instance.
    """
    return cast(T, Dependency(on))


class Dependency:
    def __init__(self, on: Any) -> None:
        if getattr(on, "__corkserve__", None) is None:
            raise ConfigurationError(
                f"depends() needs a class with @corkserve.service, not {on!r}."
            )
        self.on = on
        self._attribute: str | None = None

    @property
    def __corkserve__(self) -> Any:
        """So that `module:Service.dependency` can be served."""
        return self.on.__corkserve__

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # Kept on the instance, where a test can also put a stand-in.
        return vars(instance).setdefault(self._attribute or f"_{id(self)}", self._connect())

    def _connect(self) -> Any:
        from corkserve.framework.services.calling import Methods, caller
        from corkserve.runners.worker.worker import current_worker

        definition, worker = self.on.__corkserve__, current_worker()
        channel = worker.downstream(definition.name) if worker else None
        if channel is None:
            return self.on()
        return Methods(
            definition.name,
            definition.apis,
            lambda method, is_async: caller(method, channel, is_async),
        )
