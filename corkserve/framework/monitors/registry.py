"""`monitor`, and the monitors that each worker has made."""

from __future__ import annotations

import contextlib
import pkgutil
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from corkserve.configuration.settings import MonitoringSettings
from corkserve.exceptions import ConfigurationError
from corkserve.framework.monitors.base import MonitorBase, NoMonitor
from corkserve.framework.monitors.files import DefaultMonitor, read_log_config
from corkserve.runners.worker.current import CurrentWorker, current_worker, is_warming_up

Monitors = dict[str, MonitorBase[Any]]

_of_workers: weakref.WeakKeyDictionary[CurrentWorker, Monitors] = weakref.WeakKeyDictionary()
_of_process: Monitors = {}
_lock = threading.RLock()


@contextlib.contextmanager
def monitor(
    name: str,
    monitor_class: type[MonitorBase[Any]] | str | None = None,
    monitor_options: Mapping[str, Any] | None = None,
) -> Iterator[MonitorBase[Any]]:
    """Gives a monitor with `log` and `log_batch`. What a block logs is kept unless it raises.

    The other arguments take the place of `monitoring.type` and add to `monitoring.options`. They
    count the first time that a worker uses `name`.
    """
    if is_warming_up.get():
        yield NoMonitor(name)
        return
    worker = current_worker()
    with _lock:
        monitors = _of_process if worker is None else _of_workers.setdefault(worker, {})
        if name not in monitors:
            settings = _settings_of(worker)
            kind = _find_class(monitor_class or settings.type) if settings.enabled else NoMonitor
            monitors[name] = kind(name, **{**settings.options, **(monitor_options or {})})
    found = monitors[name]
    found.start_record()
    try:
        yield found
    except BaseException:
        found._end_record()
        raise
    found.stop_record()


def check_settings(settings: MonitoringSettings) -> None:
    """For start-up, so that a mistake does not fail each request."""
    _find_class(settings.type)
    if file := settings.options.get("log_config_file"):
        read_log_config(file)


def _find_class(kind: type[MonitorBase[Any]] | str) -> type[MonitorBase[Any]]:
    if kind == "default":
        return DefaultMonitor
    if not isinstance(kind, str):
        return kind
    try:
        if kind == "otlp":
            pkgutil.resolve_name("opentelemetry.exporter.otlp.proto.http")
        found = pkgutil.resolve_name(f"{__package__}.otlp:OTLPMonitor" if kind == "otlp" else kind)
    except (ImportError, AttributeError, ValueError) as error:
        advice = (
            "Install corkserve[otlp]" if kind == "otlp" else "Use default, otlp or module.Class"
        )
        raise ConfigurationError(f"monitoring.type is {kind!r}: {error}. {advice}.") from None
    if not (isinstance(found, type) and issubclass(found, MonitorBase)):
        raise ConfigurationError(
            f"monitoring.type is {kind!r}, which is no subclass of MonitorBase."
        )
    return found


def _settings_of(worker: CurrentWorker | None) -> MonitoringSettings:
    if worker is not None:
        return worker.deployment.settings.runners[worker.runner.name].monitoring
    from corkserve.configuration.resolve import Declared, resolve

    anyone = Declared("monitor", {}, {}, "service")
    return resolve([anyone]).settings.runners[anyone.name].monitoring
