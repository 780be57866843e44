"""Serves tests/tasks/service.py, and speaks to its tasks in plain HTTP."""

import contextlib
import json

from tests.support.serving import ROOT, serve, wait_until


def serve_jobs(home, gate, server=None, folder=ROOT / "tests/tasks", command=None, **tasks):
    """`tasks` and `server` are settings."""
    configuration = home / "configuration.yaml"
    configuration.write_text(json.dumps({"api_server": {"tasks": tasks, **(server or {})}}))
    env = {**gate.env, "CORKSERVE_HOME": str(home), "CORKSERVE_CONFIG": str(configuration)}
    return serve("service:Jobs", folder, env=env, command=command)


def kill_all(server):
    processes = [server.supervisor(), *server.supervisor().children(recursive=True)]
    for process in processes:  # Stopped first, so that none learns of another's end.
        with contextlib.suppress(Exception):
            process.suspend()
    for process in processes:
        with contextlib.suppress(Exception):
            process.kill()
    server.wait_for_exit()


class Tasks:
    """One method's routes, on anything that has httpx's `request`."""

    def __init__(self, http, method, **headers):
        self.http, self._method, self._headers = http, method, headers

    def try_submit(self, **body):
        return self.http.post(f"/{self._method}/submit", json=body, headers=self._headers)

    def submit(self, **body):
        reply = self.try_submit(**body)
        assert reply.status_code == 200, reply.text
        return reply.json()["task_id"]

    def ask(self, action, task_id):
        verb = {"retry": "POST", "cancel": "PUT"}.get(action, "GET")
        path, query = f"/{self._method}/{action}", {"task_id": task_id}
        return self.http.request(verb, path, params=query, headers=self._headers)

    def status(self, task_id):
        return self.ask("status", task_id).json()["status"]

    def result(self, task_id):
        wait_until(lambda: self.status(task_id) not in ("pending", "in_progress"), "a task ends")
        return self.ask("get", task_id)
