"""`depends`: one service's handle on another."""

from __future__ import annotations

import functools
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar, overload

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import ConfigurationError, CorkserveException, UnsupportedFeature
from corkserve.framework.probes import IS_READY
from corkserve.framework.task_paths import with_task_calls

if TYPE_CHECKING:
    from corkserve.framework.services.remote import RemoteService

T = TypeVar("T")

_REMOTE_TIMEOUT_S = 60.0  # The default of `traffic.timeout`.


@overload
def depends(on: type[T], *, url: str | None = None) -> T: ...
@overload
def depends(*, url: str) -> Any: ...
def depends(
    on: Any = None, *, url: str | None = None, deployment: Any = None, cluster: Any = None
) -> Any:
    """Declare, as a class attribute, another service that this one calls.

    In a server the other service runs in workers of its own. Outside one it is a plain instance.
    With `url` it is a server that runs already, and nothing is started.
    """
    if deployment is not None or cluster is not None:
        raise UnsupportedFeature(
            "depends(deployment=..., cluster=...) needs BentoCloud. Give the deployment's url=."
        )
    return Dependency(on, url)


def _is_service(on: Any) -> bool:
    # An undecorated subclass does not count: the workers would build its base class instead.
    if isinstance(on, Dependency):
        on = on.on
    return isinstance(on, type) and "__corkserve__" in vars(on)


class Dependency:
    """What `depends` returns: a class attribute that gives each instance the other service."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, on: Any, url: str | None) -> None:
        if (on is not None or not url) and not _is_service(on):
            raise ConfigurationError(
                f"depends() needs a class with @corkserve.service, or a url=, not {on!r}."
            )
        self.on = on
        self.url = url or None
        self._attribute: str | None = None

    @property
    def __corkserve__(self) -> Any:
        """The other service's definition, so that `module:Service.dependency` can be served."""
        return getattr(self.on, "__corkserve__", None)

    @functools.cached_property
    def remote(self) -> RemoteService:
        from corkserve.framework.services.remote import RemoteService

        assert self.url is not None
        config = self.__corkserve__.config if self.on else {}
        timeout_s = float((config.get("traffic") or {}).get("timeout") or _REMOTE_TIMEOUT_S)
        return RemoteService(self.url, timeout_s * 1.01)  # Time for its own 504 to arrive.

    def __getattr__(self, name: str) -> Any:
        advice = "" if name.startswith("_") else ": depends() must be assigned in the class's body"
        raise AttributeError(f"A dependency has {name!r} only through an instance{advice}.")

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # Kept on the instance, where a test can also put a stand-in.
        kept, key = vars(instance), self._attribute or f"_{id(self)}"
        return kept[key] if key in kept else kept.setdefault(key, self._connect())

    def _connect(self) -> Any:
        from corkserve.framework.services.calling import (
            Channel,
            Methods,
            dependency_caller,
            stored_tasks,
        )
        from corkserve.runners.worker.current import current_worker

        definition, worker = self.__corkserve__, current_worker()
        channel: Channel | None
        if self.url is None:
            channel = worker.downstream(definition.name) if worker else None
        else:
            from corkserve.framework.services.remote import RemoteChannel, UntypedMethods

            if definition is None:
                untyped = UntypedMethods(self.remote)
                if conventions().reserves_is_ready:
                    vars(untyped)["is_ready"] = functools.partial(self._is_ready, None)
                return untyped
            channel = RemoteChannel(self.remote, definition.apis)
        if channel is None:
            return self.on()

        def make(method: Any, is_async: bool) -> Any:
            call = dependency_caller(method, channel, is_async)
            if not method.is_task:
                return call
            if self.url is not None:
                return with_task_calls(call, lambda: self.remote.task_calls(method.name, is_async))
            return with_task_calls(call, lambda: stored_tasks(method, is_async, definition.name))

        methods = Methods(definition.name, definition.apis, make)
        if "is_ready" not in definition.apis:
            vars(methods)["is_ready"] = functools.partial(self._is_ready, channel)
        return methods

    async def _is_ready(self, channel: Any, timeout: float | None = None) -> bool:
        """Whether it has a worker, and its `__is_ready__`, if any, says yes within `timeout` s."""
        import asyncio  # The planner starts sooner without it.

        if self.url is not None:
            answer = self.remote.is_ready()
        elif channel.pool.can_serve and IS_READY in channel.pool.methods:
            answer = channel.call_async(IS_READY, channel.capture(IS_READY, {}))
        else:
            return bool(channel.pool.can_serve)
        try:
            return bool(await asyncio.wait_for(answer, timeout))
        except (asyncio.TimeoutError, CorkserveException):
            return False
