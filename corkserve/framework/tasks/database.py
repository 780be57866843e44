"""The tables of the task store, and the little in which SQLite and PostgreSQL differ."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from corkserve.exceptions import ConfigurationError, MissingDependencyException, Overloaded

FORMAT_VERSION = 1
# PostgreSQL would store more, but it sends a body as hexadecimal, and no value beyond 1 GiB.
LARGEST_BODY_BYTES = 500 * 1024 * 1024

_PATIENCE_S = 10  # For a lock or a connection.
_CREATION_LOCK = 0x636F726B  # Any number that all servers agree on.

_tables = sql.MetaData()
versions = sql.Table(
    "corkserve_task_format", _tables, sql.Column("version", sql.Integer, nullable=False)
)
# Times are seconds since 1970 on the database's clock, since those of hosts differ.
tasks = sql.Table(
    "corkserve_tasks",
    _tables,
    sql.Column("number", sql.BigInteger().with_variant(sql.Integer, "sqlite"), primary_key=True),
    sql.Column("id", sql.Text, nullable=False, unique=True),
    sql.Column("method", sql.Text, nullable=False),  # "Service.method"
    sql.Column("owner", sql.Text, nullable=False),
    sql.Column("status", sql.Text, nullable=False),
    sql.Column("size_bytes", sql.BigInteger, nullable=False),
    sql.Column("created_s", sql.Double, nullable=False),
    sql.Column("started_s", sql.Double),
    sql.Column("expires_s", sql.Double, index=True),  # Set once it has ended.
    sql.Column("holder", sql.Text),  # The API server that has its lease.
    # None may take it before then. For a pending task, this is also its place in the queue.
    sql.Column("held_until_s", sql.Double, nullable=False),
    sql.Column("crashes", sql.Integer, nullable=False, default=0),
    sql.Column("lost_leases", sql.Integer, nullable=False, default=0),
    sql.Index("corkserve_tasks_in_order", "method", "status", "crashes", "held_until_s", "number"),
)
# Bodies have tables of their own, since a change of status rewrites the whole row.
requests, responses = (
    sql.Table(
        f"corkserve_task_{name}",
        _tables,
        sql.Column("id", sql.ForeignKey(tasks.c.id, ondelete="CASCADE"), primary_key=True),
        sql.Column("head", sql.LargeBinary, nullable=False),
        sql.Column("body", sql.LargeBinary, nullable=False),
    )
    for name in ("requests", "responses")
)


class StoreUnavailable(Overloaded):
    """The database is full or out of reach. `cause` is for the log, since it may name a host."""

    def __init__(self, cause: str) -> None:
        is_full = any(words in cause for words in ("disk is full", "No space left"))
        what = "is full" if is_full else "cannot be reached or written to"
        reason = "task_store_full" if is_full else "task_store_unavailable"
        super().__init__(f"The task store {what}. Try again later.", reason=reason)
        self.cause, self.is_full = cause, is_full


class Database:
    """Transactions on one database. It connects, and makes its tables, when it is first used."""

    def __init__(self, url: str) -> None:
        self._url = parse_url(url)
        self._is_sqlite = self._url.drivername == "sqlite"
        self._engine = _sqlite(self._url) if self._is_sqlite else _postgresql(self._url)
        self._is_checked = False
        self.now_s = sql.literal_column(
            "((julianday('now') - 2440587.5) * 86400)"
            if self._is_sqlite
            else "date_part('epoch', statement_timestamp())",
            sql.Double,
        )

    def __str__(self) -> str:
        return f"{self._url.database if self._is_sqlite else self._url.set(query={})}"

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            if not self._is_checked:
                self._check_format()
            with self._engine.begin() as connection:
                yield connection
        except (SQLAlchemyError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise StoreUnavailable(" ".join(str(cause).split())) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        """What is written is on the disk once the block has ended."""
        with self.reading() as connection:
            if self._is_sqlite:  # It has no locks on rows.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    def _check_format(self) -> None:
        if self._is_sqlite:  # SQLite would let every user read it.
            path = Path(self._url.database or "")
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        with self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_CREATION_LOCK)))
            if not sql.inspect(connection).has_table(versions.name):
                _tables.create_all(connection)
                connection.execute(versions.insert().values(version=FORMAT_VERSION))
            version = connection.scalar(sql.select(versions.c.version))
        if version != FORMAT_VERSION:
            raise ConfigurationError(
                f"The tasks in {self} have format {version}, and this release of corkserve reads "
                f"format {FORMAT_VERSION}. Upgrade it, or change api_server.tasks.url."
            )
        self._is_checked = True


def parse_url(text: str) -> sql.URL:
    """With our own driver, and with an absolute path, since processes change their folder."""
    with contextlib.suppress(ArgumentError, ValueError):
        url = sql.make_url(text.strip())
        kind = url.get_backend_name()
        if kind in ("postgres", "postgresql"):
            return url.set(drivername="postgresql")
        if kind == "sqlite" and url.database not in (None, "", ":memory:") and not url.host:
            path = os.path.abspath(os.path.expanduser(url.database or ""))
            return sql.URL.create("sqlite", database=path)
    raise ConfigurationError(
        "api_server.tasks.url must be like postgresql://user:password@host/database or "
        "sqlite:////absolute/path/tasks.sqlite."
    )


def _sqlite(url: sql.URL) -> sql.Engine:
    # With no isolation level, the driver leaves it to us to begin a transaction.
    options = {"timeout": _PATIENCE_S, "isolation_level": None}
    engine = sql.create_engine(url, connect_args=options, hide_parameters=True)

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _postgresql(url: sql.URL) -> sql.Engine:
    # Without these, a host that has vanished would hold a thread for a quarter of an hour.
    timeouts = {
        "connect_timeout": str(_PATIENCE_S),
        "tcp_user_timeout": str(_PATIENCE_S * 1000),
        "keepalives_idle": str(_PATIENCE_S),
    }
    query = {**timeouts, "client_encoding": "utf8", **url.query}
    url = url.set(drivername="postgresql+psycopg", query=query)
    try:
        return sql.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    except ImportError:
        raise MissingDependencyException(
            "Tasks in PostgreSQL need its driver: pip install 'corkserve[postgresql]'."
        ) from None
