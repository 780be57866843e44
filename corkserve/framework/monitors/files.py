"""The default monitor: files of JSON lines, where BentoML puts them."""

from __future__ import annotations

import fcntl
import json
import logging
import logging.config
import os
from datetime import date, datetime
from pathlib import Path
from typing import Any

from corkserve.configuration.bundled import served_bundle
from corkserve.configuration.environment import home_folder
from corkserve.exceptions import ConfigurationError
from corkserve.framework.context import server_context
from corkserve.framework.monitors.base import Columns
from corkserve.framework.monitors.rows import Row, RowMonitor, server_fields

_KINDS = ("data", "schema")


class DefaultMonitor(RowMonitor):
    """Appends to `<log_path>/<name>/data/data.<worker>.log`, and likewise for `schema`."""

    def __init__(
        self,
        name: str,
        log_path: str | os.PathLike[str] = "monitoring",
        log_config_file: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name, **options)
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise ConfigurationError(f"A monitor's name is a folder in log_path, unlike {name!r}.")
        index = server_context.worker_index or 0
        folder = Path(_base_folder(), log_path, name)
        self._paths = {kind: folder / kind / f"{kind}.{index}.log" for kind in _KINDS}
        self._loggers: dict[str, logging.Logger] = {}
        if log_config_file is not None:
            for path in self._paths.values():
                path.parent.mkdir(parents=True, exist_ok=True)
            fields = {f"{kind}_filename": path for kind, path in self._paths.items()}
            config = read_log_config(log_config_file, worker_id=index, monitor_name=name, **fields)
            self._loggers = _configure(config)

    def export_schema(self, columns_schema: Columns) -> None:
        schema = {"meta_data": server_fields(), "columns": list(columns_schema.values())}
        self._write([schema], "schema")

    def _shared_fields(self) -> Row:
        return {"timestamp": datetime.now().isoformat()}

    def _write(self, rows: list[Row], kind: str = "data") -> None:
        if self._loggers:
            for row in rows:
                self._loggers[kind].info(row)
        else:
            lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
            _append(self._paths[kind], lines, is_daily=kind == "data")


def _base_folder() -> Path:
    """A bundle's own folder never changes, and goes when the bundle is deleted."""
    bundle = served_bundle().name
    return home_folder() / "corkserve-records" / bundle if bundle else Path.cwd()


def read_log_config(file: str, **fields: object) -> Any:
    import yaml

    names = ("data_filename", "schema_filename", "worker_id", "monitor_name")
    try:
        text = Path(file).read_text("utf-8-sig")
        config = yaml.safe_load(text.format(**dict.fromkeys(names, "unset") | fields))
    except (OSError, LookupError, ValueError, yaml.YAMLError) as error:
        raise ConfigurationError(f"log_config_file {file} cannot be used: {error!r}") from None
    if not (isinstance(config, dict) and config.get("version") == 1):
        raise ConfigurationError(f"log_config_file {file} must be a dictConfig, with `version: 1`.")
    return {"disable_existing_loggers": False} | config  # Or it would silence the worker's own log.


def _configure(config: Any) -> dict[str, logging.Logger]:
    """Copies of the loggers, since the next monitor gives the same names its own files."""
    logging.config.dictConfig(config)
    copies = {}
    for kind in _KINDS:
        named = logging.getLogger(f"bentoml_monitor_{kind}")
        copies[kind] = copy = logging.Logger(named.name, named.getEffectiveLevel())
        copy.handlers, copy.filters = list(named.handlers), list(named.filters)
        copy.parent, copy.propagate = named.parent, named.propagate
    return copies


def _append(path: Path, lines: bytes, is_daily: bool) -> None:
    """All of the lines or none. Other services, and a worker's successor, may share the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if is_daily and path.exists():
            day = date.fromtimestamp(path.stat().st_mtime)
            if day < date.today() and not (old := Path(f"{path}.{day}")).exists():
                path.rename(old)
        with path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                file.truncate(size)
                raise
    finally:
        os.close(folder)
