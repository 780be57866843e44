"""Tasks run on either side of a rollout, and its end loses none."""

import pytest

from tests.support.rollouts import Operator, environment, save
from tests.support.serving import serve_source, wait_until
from tests.support.tasks import Tasks

pytestmark = pytest.mark.full

SOURCE = """
    import corkserve
    from tests.support.gate import hold

    @corkserve.service(threads=2)
    class Jobs:
        stored = corkserve.models.BentoModel("m")

        def __init__(self):
            self.version = self.stored.tag.version

        @corkserve.task(retry_on_crash=True)
        def job(self, row: str) -> str:
            if row == "hold" and hold(self.version) == "fail":
                raise RuntimeError("no")
            return f"{row} {self.version}"
"""


def test_tasks_outlast_a_rollback_and_a_promotion(tmp_path, gate):
    save(tmp_path, "m:a")
    with serve_source(SOURCE, tmp_path, env=gate.env | environment(tmp_path)) as server:
        save(tmp_path, "m:b")
        operator, job = Operator(server), Tasks(server.http, "job")

        def is_on_canary():
            return job.result(job.submit(row="try")).text == "try b"

        operator.run("start", "m:b", "--share", "100")
        wait_until(is_on_canary)
        task_id, call = job.submit(row="hold"), gate.next()
        operator.run("rollback")
        assert not is_on_canary()
        call.release("fail")
        assert (call.value, *gate.let_through()) == ("b", "a")
        assert job.result(task_id).text == "hold a"
        operator.wait_for_end()

        task_id, call = job.submit(row="hold"), gate.next()
        operator.run("start", "m:b", "--share", "0")
        operator.run("promote")
        assert is_on_canary()
        call.release()
        assert job.result(task_id).text == "hold a"
        operator.wait_for_end()
