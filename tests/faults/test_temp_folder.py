"""The temporary folder fills up or is cleaned. Each server here has one of its own."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from corkserve.observability.registry import MmapRegistry, read_registries
from corkserve.runners.processes import run_folder
from corkserve.runners.processes.dead_folders import remove_dead_folders
from corkserve.runners.processes.run_folder import FolderLost, FolderTaken, RunFolder
from tests.support.serving import serve_source, wait_until

SOURCE = """
    import os
    from pathlib import Path

    import corkserve
    from prometheus_client import Counter

    seen = Counter("seen", "Rows", ["row"])

    @corkserve.service(admin_token="sesame")
    class Model:
        @corkserve.api(batchable=True, max_batch_size=32)
        def sizes(self, rows: list[str]) -> list[int]:
            for row in rows:
                seen.labels(row).inc()
            return [len(rows)] * len(rows)

        @corkserve.api
        def upload(self, file: Path) -> str:
            return file.read_text()
"""
REQUESTS = "bentoml_service_request_total"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def private():
    """Not pytest's folder, whose path may be too long for a socket."""
    with tempfile.TemporaryDirectory(prefix="private-") as folder:
        yield Path(folder)


def on_tmpfs(folder, options):
    """The start of a command that runs with a small file system on `folder`, seen by it alone."""
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, str(folder)]
    if not shutil.which("unshare") or subprocess.call([*command, "true"]):
        pytest.skip("needs permission to mount a tmpfs in a namespace")
    return [*command, sys.executable]


def sizes(server, *rows):
    return server.post("/sizes", {"rows": rows}).json()


def change(server, **batching):
    body = {"method": "sizes", "batching": batching}
    return server.post("/corkserve/batching", body, headers={"authorization": "Bearer sesame"})


def replace(server, name, count=1):
    server.children()[name].kill()
    server.wait_for_log(f"{name} is ready again", count)


@needs_linux
def test_a_cleaned_folder_fails_no_request_and_loses_no_count_or_setting(tmp_path, private):
    with serve_source(SOURCE, tmp_path, env={"TMPDIR": str(private)}) as server:
        [folder] = private.iterdir()
        assert change(server, max_batch_size=2).status_code == 200
        assert sizes(server, "a", "a", "a", "a") == [2] * 4
        opened = server.supervisor().open_files
        wait_until(lambda: any("counter_" in file.path for file in opened()), "it holds the file")

        for count in (1, 2):  # The second time, links are deleted.
            with contextlib.suppress(OSError):  # The supervisor may be quicker.
                shutil.rmtree(private)
            server.wait_for_log("have been restored", count)
        assert server.post("/upload", files={"file": ("a.txt", b"text")}).text == "text"
        assert server.metric(REQUESTS, endpoint="/sizes") == 1
        assert server.metric("seen_total", row="a") == 4
        assert folder.stat().st_mode & 0o777 == 0o700

        wait_until((folder / "live-changes").exists)
        wait_until((folder / f"{server.children()['Model:1'].pid}.files").is_dir)
        replace(server, "Model:1")
        assert sizes(server, "a", "a", "a", "a") == [2] * 4
        assert server.metric(REQUESTS, endpoint="/sizes") == 2
        assert server.metric("seen_total", row="a") == 8
        assert server.stop() == 0
    assert "Traceback" not in server.log
    assert not list(private.iterdir())


def test_a_full_folder_fails_no_request_and_keeps_no_worker_down(tmp_path, private):
    command = [*on_tmpfs(private, "size=192k"), "-m", "corkserve"]
    with serve_source(SOURCE, tmp_path, command=command, env={"TMPDIR": str(private)}) as server:
        assert sizes(server, "a") == [1]
        filler = Path(f"/proc/{server.process.pid}/root{private}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(200_000))

        assert server.post("/sizes", {"rows": 1}).status_code == 400  # A new series.
        assert server.metric(REQUESTS, http_response_code="400") == 1
        many = [f"{n:0999}" for n in range(100)]  # More series than the user's file has room for.
        assert len(sizes(server, *many)) == 100
        upload = server.post("/upload", files={"file": ("a.txt", b"text")})
        assert (upload.status_code, "TMPDIR" in upload.text) == (503, True)
        refused = change(server, max_batch_size=2)
        assert (refused.status_code, "TMPDIR" in refused.text) == (507, True)
        replace(server, "Model:1")
        assert sizes(server, "b") == [1]

        filler.unlink()
        assert sizes(server, "b") == [1]
        assert server.metric("seen_total", row="b") == 2
        assert server.metric("corkserve_worker_restarts_total") == 1
    assert "Traceback" not in server.log


@pytest.mark.full
def test_a_folder_too_small_to_start_in_is_one_sentence(tmp_path, private):
    command = [*on_tmpfs(private, "nr_inodes=8"), "-m", "corkserve"]
    how = {"command": command, "env": {"TMPDIR": str(private)}, "wait": False}
    with serve_source(SOURCE, tmp_path, **how) as server:
        assert server.wait_for_exit() == 1
    assert "Set TMPDIR" in server.log and "Traceback" not in server.log


def test_a_ledger_on_a_full_disk_counts_on_and_stays_readable(private):
    script = """if True:
        import sys
        from pathlib import Path
        from corkserve.observability.registry import MmapRegistry, read_registries

        folder = Path(sys.argv[1])
        ledger = MmapRegistry(folder)
        for n in range(200):
            ledger.series("size", "histogram", "", {"n": str(n)}, range(200))[-1] += 1
        print(*{cells[-1] for cells in read_registries(folder).values()})
    """
    command = [*on_tmpfs(private, "size=300k"), "-c", script, str(private)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout == "1.0\n", ended.stderr
    assert ended.stderr.count("metrics will be missing") == 1


@pytest.fixture
def make_folder(private, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(private))
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(RunFolder()))


@needs_linux
def test_what_is_restored_is_locked_and_is_the_same_socket_ledger_and_pin(make_folder):
    folder = make_folder()
    metrics, socket_path = folder.path / "metrics", str(folder.path / "0.0.sock")
    folder.add_metrics(metrics, 0)
    with folder.listen(socket_path), contextlib.closing(MmapRegistry(metrics)) as ledger:
        for name in ("latest-kept", "latest-unpinned"):
            (folder.path / name).symlink_to("v1")
        folder.restore()
        (folder.path / "latest-unpinned").unlink()
        folder.restore()
        shutil.rmtree(folder.path)
        folder.restore()

        ledger.series("done_total", "counter", "", {})[0] += 1
        assert list(read_registries(metrics).values()) == [[1]]
        assert [os.readlink(each) for each in folder.path.glob("latest-*")] == ["v1"]

        async def connect():
            (await asyncio.open_unix_connection(socket_path))[1].close()

        asyncio.run(connect())
    with contextlib.ExitStack() as stack, pytest.raises(BlockingIOError):
        stack.callback(os.close, cleaner := os.open(folder.path, os.O_RDONLY))
        fcntl.flock(cleaner, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As systemd-tmpfiles asks.


def test_a_system_with_no_proc_says_that_the_folder_is_lost(make_folder, monkeypatch):
    monkeypatch.setattr(run_folder, "_descriptors_folder", lambda: None)  # Simulated.
    folder = make_folder()
    with folder.listen(str(folder.path / "0.0.sock")):
        shutil.rmtree(folder.path)
        with pytest.raises(FolderLost, match="TMPDIR"):
            folder.restore()


def test_a_folder_that_something_else_put_in_its_place_is_not_used(make_folder, tmp_path):
    folder = make_folder()
    shutil.rmtree(folder.path)
    folder.path.symlink_to(tmp_path)
    with pytest.raises(FolderTaken):
        folder.restore()


def test_a_start_removes_the_folders_of_dead_servers_and_no_others(private, tmp_path):
    env = {"TMPDIR": str(private)}
    with serve_source(SOURCE, tmp_path, env=env) as server:
        [dead] = private.glob("corkserve-*")
        (upload := dead / "1.files/upload.csv").parent.mkdir()
        upload.write_text("private")
        (dead / "link").symlink_to(tmp_path)
        remove_dead_folders(private)
        processes = [server.supervisor(), *server.children().values()]
        for process in processes:  # So that none sees another die, and cleans up.
            process.suspend()
        wait_until(lambda: all(process.status() == "stopped" for process in processes))
        for process in reversed(processes):
            process.kill()
        server.wait_for_exit()
    assert upload.exists()
    (older := private / "corkserve-unmarked").mkdir()
    with serve_source(SOURCE, tmp_path, env=env) as server:
        wait_until(lambda: not dead.exists())
        assert server.post("/sizes", {"rows": ["a"]}).json() == [1]
    assert list(private.glob("corkserve-*")) == [older] and (tmp_path / "service.py").exists()
