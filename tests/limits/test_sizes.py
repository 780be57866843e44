"""Limits on headers and bodies, on the lean path, on uvicorn's, for mounts and under middleware."""

import contextlib
import gzip
import io
import json

import pytest
from PIL import Image

from tests.support.serving import serve_source, wait_until
from tests.support.sockets import Answer, Line, ask, head, request

SMALL = b'{"x": ["a"]}'
PATHS = ["/echo", "/app/size", "/v2/models/echo/infer"]
CHUNKED = "Transfer-Encoding: chunked"
KEYS = {
    "max_request_size": 100_000,
    "max_queued_size": 150_000,
    "max_header_size": 2000,
    "max_request_rows": 50,
    "max_json_nesting": 8,
    "max_multipart_parts": 3,
    "max_image_pixels": 100,
}


@pytest.fixture(scope="module", params=["", "yes"], ids=["plain", "middleware"])
def server(limited, request):
    with limited({"READS_BODIES": request.param}, **KEYS) as server:
        yield server
        # Whatever the tests did, all of the budget has come back.
        wait_until(lambda: server.post("/echo", {"x": ["a" * 99_000]}).status_code == 200)


def text_body(size):
    return json.dumps({"x": "a" * size}).encode()


def chunked(body):
    pieces = [body[start : start + 5000] for start in range(0, len(body), 5000)]
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])


def png(side):
    Image.new("L", (side, side)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_names(answer, status, key):
    assert (answer.status, f"api_server.{key}" in answer.text) == (status, True), answer.text


@pytest.mark.parametrize("path", PATHS)
def test_a_large_head_gets_431_whether_or_not_it_ends(server, path):
    whole = request(path, SMALL, "X-Note: " + "a" * 2000)
    assert_names(ask(server, whole), 431, "max_header_size")
    assert_names(ask(server, whole[:2060] + b"a" * 3_000_000), 431, "max_header_size")
    assert_names(ask(server, head(f"{path}?{'a' * 2000}", 0)), 431, "max_header_size")
    assert ask(server, request(path, SMALL, "X-Note: " + "a" * 1800)).status in (200, 400)


def test_endless_trailers_get_431(server):
    start = head("/echo", None, CHUNKED) + chunked(SMALL)[:-2]
    assert_names(ask(server, start + b"X-Note: " + b"a" * 3_000_000), 431, "max_header_size")


@pytest.mark.parametrize("path", PATHS)
def test_a_large_body_gets_413_before_it_is_sent(server, path):
    assert_names(ask(server, head(path, 10**15)), 413, "max_request_size")
    assert_names(ask(server, head(path, 100_001, "Expect: 100-continue")), 413, "max_request_size")
    unended = head(path, None, CHUNKED) + chunked(text_body(101_000))[:-5]
    assert_names(ask(server, unended), 413, "max_request_size")


def test_a_small_body_that_inflates_past_the_limit_gets_413(server):
    bomb = gzip.compress(bytes(20_000_000))
    answer = ask(server, request("/echo", bomb, "Content-Encoding: gzip"))
    assert_names(answer, 413, "max_request_size")


@pytest.mark.parametrize("how", ["plain", "chunked", "gzip"])
def test_bodies_count_until_they_are_answered(server, gate, how):
    body = text_body(90_000)
    sent = {
        "plain": request("/held", body),
        "chunked": head("/held", None, CHUNKED) + chunked(body),
        "gzip": request("/held", gzip.compress(body), "Content-Encoding: gzip"),
    }[how]
    with Line(server, sent) as first:
        call = gate.next()
        for data in (sent, *(head(path, 90_000) for path in PATHS)):
            refused = ask(server, data)
            assert_names(refused, 503, "max_queued_size")
            assert refused.headers["retry-after"] == "1"
        assert ask(server, request("/echo", SMALL)).text == '["a"]'
        assert server.get("/readyz").status_code == 200
        call.release()
        assert first.answer().text == "90000"
    wait_until(lambda: ask(server, request("/app/size", body)).status == 200)


def test_a_promised_body_takes_no_room_until_it_comes(server, gate):
    body = text_body(90_000)
    with contextlib.ExitStack() as stack:
        lines = [stack.enter_context(Line(server, head("/held", len(body)))) for _ in range(4)]
        assert ask(server, request("/app/size", body)).status == 200
        lines[0].send(body)
        call = gate.next()
        assert_names(lines[1].send(body).answer(), 503, "max_queued_size")
        call.release()
        assert lines[0].answer().status == 200


def test_an_abandoned_body_gives_its_room_back(server):
    for path in PATHS * 2:
        with Line(server, head(path, 99_000) + b" " * 60_000):
            assert ask(server, request("/echo", SMALL)).status == 200
    wait_until(lambda: ask(server, request("/app/size", b" " * 99_000)).status == 200)


def test_limits_on_what_a_body_holds(server):
    def refusal(path, content=None, **options):
        response = server.post(path, content=content, **options)
        return Answer(response.status_code, response.headers, response.text)

    assert server.post("/anything", {"x": [[[[[[[1]]]]]]]}).status_code == 200
    for depth in (8, 300, 40_000):
        nested = b"[" * depth + b"]" * depth
        assert_names(refusal("/anything", b'{"x": %b}' % nested), 400, "max_json_nesting")
        v2 = b'{"inputs": [], "parameters": {"x": %b}}' % nested
        assert_names(refusal("/v2/models/echo/infer", v2), 400, "max_json_nesting")
    assert_names(refusal("/echo", json={"x": ["a"] * 51}), 413, "max_request_rows")
    files = [("files", ("a.txt", b"a"))] * 4
    assert server.post("/places", files=files[:3]).status_code == 200
    assert_names(refusal("/places", files=files), 400, "max_multipart_parts")
    assert server.post("/pixels", files={"image": png(10)}).text == "100"
    assert_names(refusal("/pixels", files={"image": png(11)}), 400, "max_image_pixels")


@pytest.mark.parametrize("path", ["/echo", "/app/size"])
def test_an_offer_of_http2_is_declined_and_the_body_read(server, path):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    expected = '["a"]' if path == "/echo" else str(len(SMALL))
    with Line(server) as line:
        assert line.send(request(path, SMALL, *offer)).answer().text == expected
        assert (
            line.send(head(path, None, CHUNKED, *offer)).send(chunked(SMALL)).answer()[2]
            == expected
        )
        assert line.send(head("/livez", None, *offer, method="GET")).answer().status == 200


def test_io_descriptors_keep_to_the_configured_limits(tmp_path):
    source = """
        import corkserve
        from corkserve.io import JSON, File, Image

        svc = corkserve.Service("legacy")
        for name, reader in (("json", JSON()), ("file", File()), ("image", Image())):
            svc.api(input=reader, output=JSON(), name=name)(lambda body: "read")
    """
    options = " ".join(f"api_server.{key}={value}" for key, value in KEYS.items())
    env = {"CORKSERVE_CONFIG_OPTIONS": options}
    with serve_source(source, tmp_path, target="service.py:svc", env=env) as server:
        replies = {
            "max_json_nesting": server.post("/json", json.loads("[" * 9 + "]" * 9)),
            "max_multipart_parts": server.post("/file", files=[("a", ("a", b"a"))] * 4),
            "max_image_pixels": server.post("/image", files={"a": ("a.png", png(11))}),
        }
        for key, reply in replies.items():
            assert (reply.status_code, f"api_server.{key}" in reply.text) == (400, True)
