"""The store by itself, on each database. A negative time is one that has run out."""

import contextlib
import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy

from corkserve.configuration.settings import TaskSettings
from corkserve.exceptions import ConfigurationError
from corkserve.framework.server.tokens import Tenant
from corkserve.framework.tasks.database import Database, StoreUnavailable, versions
from corkserve.framework.tasks.records import Message, owner_of
from corkserve.framework.tasks.store import NewTask, Outcome, TaskStore
from tests.support.serving import wait_until

METHOD = "Jobs.one"
SETTINGS = TaskSettings(None, 1000, None, keep_s=600, lease_s=600)


@pytest.fixture
def store(url):
    with contextlib.ExitStack() as stack:

        def make(**settings):
            database = stack.enter_context(contextlib.closing(Database(url)))
            return TaskStore(database, replace(SETTINGS, **settings), [METHOD])

        yield make


def add(store, *ids, size=1):
    return store.add(METHOD, [NewTask(each, "me", Message(b"", b"x" * size)) for each in ids])


def claim(store, most=100, most_bytes=math.inf):
    return [task.id for task in store.claim(METHOD, most, most_bytes)]


def completed(task_id, body=b""):
    return Outcome(task_id, "completed", Message(b"", body))


def test_servers_that_start_together_claim_each_task_once(store):
    def add_and_claim(number):
        own = store()
        add(own, *(f"{number}-{each}" for each in range(50)))
        return [task_id for ids in iter(lambda: claim(own, 7), []) for task_id in ids]

    with ThreadPoolExecutor(4) as threads:
        claimed = [task_id for ids in threads.map(add_and_claim, range(4)) for task_id in ids]
    assert len(claimed) == len(set(claimed)) == 200


def test_claims_go_in_order_and_within_their_bounds(store):
    own = store(max_pending=5)
    assert add(own, *"edcbaz", size=10) == [True] * 5 + [False]
    assert [claim(own, 2), claim(own, most_bytes=1), claim(own)] == [["e", "d"], ["c"], ["b", "a"]]


def test_a_server_that_lost_its_lease_has_no_say(store):
    late, other = store(lease_s=-1), store()
    add(late, "a")
    assert claim(late) == ["a"] and claim(other) == []
    assert other.free_abandoned() == 1 and claim(other) == ["a"] and other.free_abandoned() == 0
    assert late.renew(["a"]) == set() and late.settle([completed("a", b"late")]) == []
    assert other.renew(["a"]) == {"a"} and other.settle([completed("a", b"kept")])
    assert other.settle([completed("a", b"again")]) == []
    assert late.response_of(METHOD, "me", "a").body == b"kept"


def test_a_refused_task_goes_last_and_an_interrupted_one_keeps_its_place(store):
    own = store(lease_s=-1)
    add(own, "refused", "handed back", "abandoned", "waiting")
    claim(own, 3)
    own.settle([Outcome("refused", "pending", delay_s=0.002), Outcome("handed back", "pending")])
    own.free_abandoned()
    assert claim(own, 3) == ["handed back", "abandoned", "waiting"]
    wait_until(lambda: claim(own) == ["refused"])


def test_tasks_that_saw_a_crash_run_one_at_a_time(store):
    own = store()
    add(own, "a", "b")
    own.settle([Outcome(each, "pending", crashes=1) for each in claim(own)])
    add(own, "c")
    assert claim(own) == ["a", "c"] and claim(own) == []
    own.settle([completed("a")])
    assert claim(own) == ["b"]


def test_a_task_whose_servers_keep_dying_becomes_a_suspect(store):
    own, crashes = store(lease_s=-1), []
    add(own, "a")
    for _ in range(6):
        crashes += [task.crashes for task in own.claim(METHOD, 1, math.inf)]
        own.free_abandoned()
    assert crashes == [0, 0, 0, 1, 2, 3]


def test_only_tasks_that_have_ended_expire_and_their_bodies_go_too(store):
    own = store(keep_s=-1)
    add(own, "done", "canceled", "waiting")
    own.settle([completed(*claim(own, 1))])
    assert own.cancel(METHOD, "me", "canceled")
    assert own.find(METHOD, "me", "done") is own.response_of(METHOD, "me", "done") is None
    own.expire()
    with own.database.reading() as connection:
        tables = "tasks", "task_requests", "task_responses"
        left = [connection.exec_driver_sql(f"SELECT id FROM corkserve_{t}").all() for t in tables]
    assert left == [[("waiting",)], [("waiting",)], []]


def test_a_newer_format_is_refused(store):
    with store().database.writing() as connection:
        connection.execute(versions.update().values(version=2))
    with pytest.raises(ConfigurationError, match="have format 2"):
        add(store(), "a")


def test_a_full_disk_is_a_503_and_loses_nothing(tmp_path):
    with contextlib.closing(Database(f"sqlite:///{tmp_path}/small.sqlite")) as database:
        own = TaskStore(database, SETTINGS, [METHOD])
        add(own, "before")
        with database.reading() as connection:  # SQLite then fails as it does on a full disk.
            connection.execute(sqlalchemy.text("PRAGMA max_page_count = 50"))
        with pytest.raises(StoreUnavailable, match="is full") as raised:
            add(own, "large", size=1_000_000)
        assert (raised.value.error_code, raised.value.reason) == (503, "task_store_full")
        add(own, "after")
        assert claim(own) == ["before", "after"]


@pytest.mark.parametrize("text", ["tasks.db", "mysql://u:hush@h/d", "sqlite://", "sqlite://a/b"])
def test_a_url_that_cannot_be_used_is_refused_and_not_shown(text):
    with pytest.raises(ConfigurationError, match=r"tasks\.url must be like") as raised:
        Database(text)
    assert "hush" not in str(raised.value)


def test_format_1_still_opens(tmp_path):
    """The fixture is never regenerated."""
    with contextlib.closing(sqlite3.connect(tmp_path / "old.sqlite")) as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
    with contextlib.closing(Database(f"sqlite:///{tmp_path}/old.sqlite")) as database:
        own, ann = TaskStore(database, SETTINGS, [METHOD]), Tenant("ann", 2.0, True)
        response = own.response_of(METHOD, owner_of(ann), "a" * 32).response()
        assert response == (201, b"text/plain", b"A", [(b"x-seen", b"yes")])
        assert own.free_abandoned() == 1
        running, waiting = own.claim(METHOD, 10, math.inf)
        assert (running.request.body, waiting.id) == (b'{"row": "b"}', "c" * 32)
        request = waiting.request.request()
        assert (request.tenant, request.headers) == (ann, {b"content-type": b"application/json"})
        assert request.scope["query_string"] == b"page=2"
