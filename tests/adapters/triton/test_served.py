"""A repository behind `corkserve serve`, with real workers."""

import socket

import httpx
import numpy as np
import pytest
from click.testing import CliRunner

from corkserve.cli import main
from tests.support.serving import serve, wait_until
from tests.support.triton import DOUBLER, ONE_FLOAT, column, write_model
from tests.support.v2 import as_inputs, connect

# Shows each batch to the test. Its input is changed in place, which a retry must not see.
HELD = """
    import triton_python_backend_utils as pb
    from tests.support.gate import hold

    class TritonPythonModel:
        def execute(self, requests):
            xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            hold([x[:, 0].tolist() for x in xs])
            for x in xs:
                x *= 2
            if any((x < 0).any() for x in xs):
                raise pb.TritonModelException(f"negative in {len(requests)} requests")
            return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in xs]
"""
QUEUES = """
    dynamic_batching {
        priority_levels: 2
        default_priority_level: 2
        default_queue_policy {
            max_queue_size: 3
            default_timeout_microseconds: 50000000
            allow_timeout_override: true
        }
    }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    root = tmp_path_factory.mktemp("repository")
    wide = "max_batch_size: 4" + ONE_FLOAT.replace("[1]", "[-1]")
    ordered = "instance_group { count: 2 } dynamic_batching { preserve_ordering: true }"
    write_model(root / "queued", wide + QUEUES, {"1/model.py": HELD})
    write_model(root / "ordered", "max_batch_size: 1" + ONE_FLOAT + ordered, {"1/model.py": HELD})
    write_model(root / "adaptive", wide + "dynamic_batching {}", {"1/model.py": HELD})
    versions = {"1/model.py": DOUBLER, "3/model.py": DOUBLER.replace("2 * x", "3 * x")}
    write_model(root / "versions", ONE_FLOAT + "version_policy { all {} }", versions)
    with serve(".", root.parent, "--model-repository", root.name, env=gate.env) as server:
        yield server


def send(server, model, *rows, width=1, **parameters):
    data = [value for value in rows for _ in range(width)]
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(rows), width], "data": data}
    body = {"inputs": [tensor], "parameters": parameters}
    return server.post_later(f"/v2/models/{model}/infer", body)


def queue_up(server, *rows, model="queued", **options):
    def queued():
        return server.metric("corkserve_queued_requests", runner_name=model)

    before, reply = queued(), send(server, model, *rows, **options)
    wait_until(lambda: queued() == before + 1, "the request is queued")
    return reply


def data(reply):
    return reply.result().raise_for_status().json()["outputs"][0]["data"]


def test_a_request_without_a_version_gets_the_highest(server):
    client, x = connect(server), as_inputs({"x": np.float32([1])})
    assert client.get_model_metadata("versions")["versions"] == ["1", "3"]
    assert client.infer("versions", x).as_numpy("y") == [3]
    assert client.infer("versions", x, model_version="1").as_numpy("y") == [2]


def test_priorities_the_bound_and_a_timeout(server, gate):
    first, busy = send(server, "queued", 1), gate.next()
    impatient = send(server, "queued", 9, timeout=1000).result()
    assert (impatient.status_code, impatient.json()["reason"]) == (503, "timed_out")
    usual = [queue_up(server, 2, 3), queue_up(server, 4, 5), queue_up(server, 6, width=2)]
    assert send(server, "queued", 9).result().json()["reason"] == "queue_full"
    urgent = queue_up(server, 7, priority=1)
    busy.release()
    assert gate.let_through(3) == [[[7], [2, 3]], [[4, 5]], [[6]]]
    assert [data(each) for each in (first, *usual, urgent)] == [
        [2],
        [4, 6],
        [8, 10],
        [12, 12],
        [14],
    ]


@pytest.mark.parametrize("width", [1, 300, 5000])
def test_a_large_request_is_split_and_joined(server, gate, width):
    reply = send(server, "queued", *range(10), width=width)
    assert gate.let_through(3) == [[[0, 1, 2, 3]], [[4, 5, 6, 7]], [[8, 9]]]
    assert data(reply) == np.repeat(2 * column(*range(10)), width).tolist()


@pytest.mark.parametrize("width", [1, 300, 5000])
def test_an_exception_fails_only_its_own_request(server, gate, width):
    first, busy = send(server, "queued", 0), gate.next()
    good, bad = queue_up(server, 1, width=width), queue_up(server, -1, width=width)
    busy.release()
    assert gate.let_through(3) == [[[1], [-1]], [[1]], [[-1]]]
    assert (data(first), data(good)) == ([0], [2] * width)
    assert bad.result().status_code == 500
    assert bad.result().json()["error"] == "negative in 1 requests"


def test_preserve_ordering_holds_back_the_quicker_instance(server, gate):
    first, slow = send(server, "ordered", 1), gate.next()
    second, quick = send(server, "ordered", 2), gate.next()
    assert slow.pid != quick.pid
    quick.release()
    third = send(server, "ordered", 3)
    gate.next().release()  # The second's answer left its worker before this one started.
    assert not second.done()
    slow.release()
    assert [data(each) for each in (first, second, third)] == [[2], [4], [6]]


def test_no_serving_process_loads_protobuf(server):
    for name, process in server.children().items():
        libraries = " ".join(mapping.path for mapping in process.memory_maps())
        assert "google/_upb" not in libraries, f"{name} loaded protobuf"


def test_adaptive_batching_cuts_only_a_request_that_is_too_large(server, gate):
    replies = [send(server, "adaptive", 1, 2, 3)]
    busy = gate.next()
    for rows in ((4, 5, 6), (7, 8, 9), range(10, 16)):
        replies.append(queue_up(server, *rows, model="adaptive"))
    busy.release()
    assert gate.let_through(4) == [[[4, 5, 6]], [[7, 8, 9]], [[10, 11, 12, 13]], [[14, 15]]]
    assert [value for each in replies for value in data(each)] == [*range(2, 32, 2)]


def test_rows_that_hold_nothing_cannot_fill_the_memory(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2**30, 0], "data": []}
    reply = server.post("/v2/models/queued/infer", {"inputs": [tensor]})
    assert reply.status_code == 413 and "max_request_rows" in reply.text


def test_a_large_request_is_spread_over_the_instances_and_keeps_its_order(server, gate):
    reply = send(server, "ordered", *range(6))
    assert sorted(gate.let_through(6)) == [[[row]] for row in range(6)]
    assert data(reply) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("arguments", "words"), [(["absent"], "holds no model"), ([".", "other"], "not both")]
)
def test_a_wrong_model_repository_flag_is_explained(arguments, words):
    result = CliRunner().invoke(main, ["serve", "--model-repository", *arguments])
    assert result.exit_code == 2 and words in result.output


def test_the_index_can_list_only_the_models_that_are_ready(tmp_path, gate):
    loading = DOUBLER + "\n    from tests.support.gate import hold\n    hold()"
    write_model(tmp_path / "loading", ONE_FLOAT, {"1/model.py": loading})
    write_model(tmp_path / "quick", ONE_FLOAT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]  # A server says where it serves only once all is loaded.
    with (
        serve(".", tmp_path, "--port", str(port), env=gate.env, wait=False),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):

        def index(**body):
            return [each["name"] for each in http.post("/v2/repository/index", **body).json()]

        held = gate.next()
        wait_until(lambda: "quick" in index(json={"ready": True}))
        assert index(json={"ready": True}) == ["quick"]
        assert index(json={"ready": False}) == index() == ["loading", "quick"]
        for body in (b"[", b'{"ready": "yes"}'):
            refused = http.post("/v2/repository/index", content=body)
            assert refused.status_code == 400 and '{"ready": true}' in refused.json()["error"]
        held.release()
        wait_until(lambda: index(json={"ready": True}) == ["loading", "quick"])
