"""A served pair of services that die, hang and load slowly on request."""

import contextlib

from tests.support.gate import Gate
from tests.support.serving import serve_source, wait_until

SOURCE = """
    import ctypes, os, resource, threading, time
    from collections.abc import Generator
    from pathlib import Path

    import corkserve
    from tests.support.gate import hold

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def obey(row):
        if row.startswith("hold"):
            hold(row)
        elif row.startswith("first-time-hold"):
            if Path(row).exists():
                print(row, "ran again")
            else:
                Path(row).touch()
                hold(row)
        elif row == "exit":
            os._exit(3)
        elif row == "segfault":
            ctypes.string_at(0)
        elif row == "spin":
            10 ** 10 ** 10  # Never lets go of the GIL.
        elif row.startswith("sleep"):
            time.sleep(float(row[5:]))

    @corkserve.service(**{options})
    class Model:
        def __init__(self):
            self.weights = Path("weights").read_text()
            if Path("slow-start").exists():
                hold("loading")

        @corkserve.api(batchable=True)
        def run(self, rows: list[str]) -> list[str]:
            for row in rows:
                obey(row)
            return [row + self.weights for row in rows]

        @corkserve.api(batchable=True, max_latency_ms=100)
        def hurried(self, rows: list[str]) -> list[str]:
            return rows

        @corkserve.api
        def once(self, row: str) -> str:
            obey(row)
            return row

        @corkserve.api(retry_on_crash=True)
        def again(self, row: str) -> str:
            obey(row)
            return row

        @corkserve.api
        def upload(self, file: Path) -> None:
            hold(str(file))

        @corkserve.api
        def lock(self):
            return threading.Lock()

        @corkserve.api
        def stream(self) -> Generator[str, None, None]:
            yield "first "
            hold("streaming")
            yield "last"

        @corkserve.on_shutdown
        def close(self):
            print("Model closed")

    @corkserve.service
    class Front:
        model = corkserve.depends(Model)

        @corkserve.api(batchable=True)
        def run(self, rows: list[str]) -> list[str]:
            return self.model.run(rows)

        @corkserve.on_shutdown
        def close(self):
            print("Front closed with", self.model.once("Model's help"))
"""


@contextlib.contextmanager
def faulty(folder, *flags, service="Model", slow_start=False, **options):
    """Serves `service`, with `options` for Model. The server has its `gate` and its `folder`."""
    (folder / "weights").write_text("")
    if slow_start:
        (folder / "slow-start").touch()
    source, target = SOURCE.format(options=options), f"service:{service}"
    with Gate() as gate:
        how = {"target": target, "env": gate.env, "wait": not slow_start}
        with serve_source(source, folder, *flags, **how) as server:
            server.gate, server.folder, server.entry = gate, folder, service
            try:
                yield server
            finally:
                gate.release_all()


def ask(server, *rows, **options):
    return server.post_later("/run", {"rows": list(rows)}, **options)


def wait_for_accepted(server, count):
    name = "bentoml_service_request_in_progress"
    server.wait_for_metric(name, count, endpoint="/run", runner_name=server.entry)


def wait_for_readiness(server, status):
    wait_until(lambda: server.get("/readyz").status_code == status, f"/readyz gives {status}")
