"""Tasks outlive their workers, their servers and their database."""

import signal
import sys
from pathlib import Path

import pytest

from benchmarks.endurance.subject import can_fill_temporary_folder
from tests.support.serving import ROOT, wait_until
from tests.support.tasks import Tasks, kill_all, serve_jobs


def test_tasks_survive_the_death_of_every_process(tmp_path, gate):
    with serve_jobs(tmp_path, gate, lease_s=2) as server:
        one = Tasks(server.http, "one")
        one.result(done := one.submit(row="done"))
        rows = ["hold a", "hold b", "c", "d"]
        ids = [one.submit(row=row) for row in rows]
        gate.next(), gate.next()
        reply = server.post("/shout/submit", files={"file": ("a.txt", b"kept")})
        kill_all(server)
    with serve_jobs(tmp_path, gate, lease_s=60) as server:
        one = Tasks(server.http, "one")
        assert sorted(gate.let_through(2)) == rows[:2]
        assert [one.result(each).text for each in (done, *ids)] == ["DONE", *map(str.upper, rows)]
        assert Tasks(server.http, "shout").result(reply.json()["task_id"]).content == b"KEPT"


@pytest.mark.full
def test_a_task_that_kills_its_worker_fails_alone(tmp_path, gate):
    with serve_jobs(tmp_path, gate) as server:
        one, many = Tasks(server.http, "one"), Tasks(server.http, "many")
        many.result(many.submit(rows=["warm"] * 32))
        for tasks, name, wrap in ((many, "rows", lambda row: [row]), (one, "row", str)):
            held = [one.submit(row="hold"), one.submit(row="hold")]
            calls = [gate.next(), gate.next()]
            ids = {row: tasks.submit(**{name: wrap(row)}) for row in ("a", "kill", "b", "c")}
            for task_id in held:  # Then they do not run again if the crash takes them too.
                one.ask("cancel", task_id)
            for call in calls:
                call.release()
            killer = tasks.result(ids.pop("kill"))
            assert killer.status_code == 500 and "each time its worker" in killer.text
            for row, task_id in ids.items():
                assert tasks.result(task_id).text.strip('["]') == row.upper()


@pytest.mark.full
def test_any_server_answers_for_any_task_and_takes_over(tmp_path, gate, url):
    with serve_jobs(tmp_path, gate, url=url, lease_s=4) as first:
        here = Tasks(first.http, "one")
        canceled, orphan = here.submit(row="hold 1"), here.submit(row="hold 2")
        calls = {call.value: call for call in (gate.next(), gate.next())}
        with serve_jobs(tmp_path, gate, url=url, server={"workers": 2}) as second:
            there = Tasks(second.http, "one")
            assert there.result(here.submit(row="spare")).text == "SPARE"  # The first is busy.
            assert there.ask("cancel", canceled).status_code == 200
            calls["hold 1"].release()
            assert here.status(canceled) == "canceled"
            kill_all(first)
            assert gate.let_through() == ["hold 2"]
            assert there.result(orphan).text == "HOLD 2" and there.status(canceled) == "canceled"


@pytest.mark.full
def test_shutdown_finishes_what_it_can_and_hands_back_the_rest(tmp_path, gate):
    grace = {"timeout_graceful_shutdown": 5}
    with serve_jobs(tmp_path, gate, server=grace, lease_s=3600) as server:
        one = Tasks(server.http, "one")
        ids = [one.submit(row=f"hold {number}") for number in range(3)]
        calls = {call.value: call for call in (gate.next(), gate.next())}
        api = server.children()["api:1"]
        server.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/readyz").status_code == 503)
        calls["hold 0"].release()
        wait_until(lambda: not api.is_running(), "the API server has ended")
        calls["hold 1"].release()  # Or the supervisor would wait long for its worker.
        server.wait_for_exit()
    with serve_jobs(tmp_path, gate) as server:
        one = Tasks(server.http, "one")
        assert one.status(ids[0]) == "completed"
        assert sorted(gate.let_through(2)) == ["hold 1", "hold 2"]
        assert [one.result(each).text for each in ids] == ["HOLD 0", "HOLD 1", "HOLD 2"]


@pytest.mark.full
def test_a_database_that_is_down_refuses_tasks_and_loses_none(tmp_path, gate, postgresql):
    with serve_jobs(tmp_path, gate, url=postgresql.new_database()) as server:
        one = Tasks(server.http, "one")
        task_id, call = one.submit(row="hold"), gate.next()
        postgresql.crash()
        try:
            call.release()
            refused = one.try_submit(row="a")
            assert (refused.status_code, refused.json()["reason"]) == (
                503,
                "task_store_unavailable",
            )
            assert "postgresql" not in refused.text and server.post("/live").text == "here"
        finally:
            postgresql.start()
        assert one.result(task_id).text == "HOLD"


@pytest.mark.full
def test_tasks_that_are_left_behind_are_named_and_not_run(tmp_path, gate):
    """By a project that has moved, which is the same as another project, and by a new name."""
    with serve_jobs(tmp_path, gate) as server:
        one = Tasks(server.http, "one")
        task_id = one.submit(row="hold")
        gate.next()
        kill_all(server)
    source = (ROOT / "tests/tasks/service.py").read_text()
    (tmp_path / "service.py").write_text(source)
    with serve_jobs(tmp_path, gate, folder=tmp_path) as server:
        assert Tasks(server.http, "one").ask("status", task_id).status_code == 404
        url = server.wait_for_log(r"1 tasks of a service .*tasks.url to (\S+)").group(1)
    (tmp_path / "service.py").write_text(source.replace("def one(", "def renamed("))
    with serve_jobs(tmp_path, gate, folder=tmp_path, url=url) as server:
        assert "1 tasks wait for Jobs.one, which is not a task any more" in server.log


@pytest.mark.full
def test_a_full_disk_refuses_tasks_until_it_has_room(tmp_path, gate):
    if not can_fill_temporary_folder():
        pytest.skip("needs a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    script = (
        'mount -t tmpfs -o size=16m tmpfs "$0" && head -c 14M /dev/zero > "$0/other" && exec "$@"'
    )
    command = ["unshare", "--mount", "sh", "-c", script, disk, sys.executable, "-m", "corkserve"]
    with serve_jobs(tmp_path, gate, command=command, url=f"sqlite:///{disk}/t.sqlite") as server:
        one, blank, ids = Tasks(server.http, "one"), Tasks(server.http, "blank"), []
        too_large = blank.submit(size=3_000_000)
        server.wait_for_log("disk is full")
        assert one.result(one.submit(row="small")).text == "SMALL"
        while (reply := one.try_submit(row="a" * 100_000)).is_success:
            ids.append(reply.json()["task_id"])
        assert (reply.status_code, reply.json()["reason"]) == (503, "task_store_full")
        assert one.ask("status", ids[0]).is_success and server.post("/live").text == "here"
        Path(f"/proc/{server.process.pid}/root{disk}/other").unlink()
        assert {one.result(each).text for each in ids} == {"A" * 100_000}
        assert len(blank.result(too_large).text) == 3_000_000
        assert one.result(one.submit(row="b")).text == "B"


@pytest.mark.full
def test_a_home_that_cannot_be_written_stops_only_tasks(tmp_path, gate):
    (tmp_path / "corkserve-tasks").touch()
    with serve_jobs(tmp_path, gate) as server:
        one = Tasks(server.http, "one")
        assert "They get 503 until it is writable" in server.log
        assert one.try_submit(row="a").status_code == 503
        assert server.post("/one", {"row": "a"}).text == "A"
        (tmp_path / "corkserve-tasks").unlink()
        assert one.result(one.submit(row="b")).text == "B"
