"""shop.py on real BentoML and on corkserve, with only the import changed."""

from pathlib import Path

import pytest

from tests.support.differential import both

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    source = Path(__file__).with_name("shop.py").read_text()
    with both(source, tmp_path_factory.mktemp("shop"), "service:Shop") as pair:
        yield pair


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("/text", {"json": {"text": "né ", "times": "2", "extra": 1}}, 200),
        ("/text", {"data": {"text": "form", "times": "2"}}, 200),
        ("/v2/sign", {}, 200),
        ("/nothing", {}, 200),
        ("/root", {"content": "quiet", "headers": {"content-type": "text/plain"}}, 200),
        ("/root_model", {"json": {"name": "fig"}}, 200),
        ("/search", {"json": {"query": "q"}}, 200),
        ("/matrix", {"json": {"values": [1, 2, 3, 4]}}, 200),
        ("/lengths", {"json": {"texts": ["a", "bcd"]}}, 200),
        ("/length", {"json": {"text": "four"}}, 200),
        ("/doubled", {"json": {"rows": [[1, 2], [3, 4]]}}, 200),
        ("/order", {"json": {"order": {"name": "fig"}}}, 200),
        ("/shout", {"files": {"file": ("a.txt", b"quiet")}, "data": {"suffix": "!"}}, 200),
        ("/words", {"json": {"text": "a b c"}}, 200),
        ("/basket", {"json": {"size": 2}}, 200),
        ("/words", {"json": {"text": ""}}, 400),
        ("/fail", {"json": {"how": "invalid"}}, 400),
        ("/fail", {"json": {"how": "missing"}}, 404),
        ("/fail", {"json": {"how": "teapot"}}, 418),
        ("/text", {"json": {"text": "a"}, "headers": {"host": "other.example"}}, 400),
        ("/unknown", {}, 404),
    ],
)
def test_statuses_and_bodies_agree(pair, path, options, status):
    assert pair.agree("POST", path, **options)[0] == status


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *[(probe, 200) for probe in ("/livez", "/healthz", "/readyz")],
        ("/text", 405),
        ("/web/items/7", 200),
        ("/web/items/seven", 422),
    ],
)
def test_other_routes_agree(pair, path, status):
    assert pair.agree("GET", path)[0] == status


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/text", {}),
        ("/text", {"text": "a", "times": -1}),
        ("/order", {"order": {"count": "many"}}),
        ("/search", {"query": "q", "limit": 0}),
    ],
)
def test_validation_errors_agree(pair, path, body):
    def problems(reply):
        return [(each["type"], each["loc"], each["msg"]) for each in reply.json()["detail"]]

    assert pair.agree("POST", path, json=body, view=problems)[0] == 400


@pytest.mark.parametrize(
    ("path", "how", "status"),
    [
        ("/fail", "denied", 403),
        ("/fail", "busy", 503),
        ("/fail", "bug", 500),
        ("/fail", "downstream", 404),
        ("/fail", "http", 500),
        ("/slow", "", 504),
    ],
)
def test_errors_in_each_servers_own_words_have_the_same_shape(pair, path, how, status):
    def shape(reply):
        body = reply.json()
        assert "secret" not in reply.text
        return type(body), "error" in (body[0] if isinstance(body, list) else body)

    assert pair.agree("POST", path, json={"how": how}, view=shape)[0] == status


def test_a_model_that_fails_validation_inside_a_method_is_a_400(pair):
    replies = pair.send("POST", "/fail", json={"how": "validation"})
    assert [reply.status_code for reply in replies] == [400, 400]


def test_the_context_agrees(pair):
    def head(reply):
        return reply.text, reply.headers["x-said"], reply.cookies["taste"]

    seen = pair.agree("POST", "/headed?page=2", headers={"x-say": "hi"}, view=head)
    assert seen == (202, "text/plain", ("2", "hi", "oak"))


def test_the_schema_has_the_same_routes_parameters_and_kinds(pair):
    def routes(reply):
        return {
            route["name"]: (
                route["route"],
                route["batchable"],
                {
                    key: each.get("type")
                    for key, each in route["input"].get("properties", {}).items()
                },
                route["input"].get("root_input"),
                route["output"].get("type"),
                route["output"].get("is_stream"),
            )
            for route in reply.json()["routes"]
        }

    theirs, ours = map(routes, pair.send("GET", "/schema.json"))
    assert ours == theirs and len(ours) > 10


def test_every_metric_of_bentomls_is_there_with_the_same_labels(pair):
    pair.send("POST", "/doubled", json={"rows": [[1]]})
    pair.send("POST", "/order", json={"order": {"name": "fig"}})
    theirs, ours = pair.metric_names()
    # BentoML keeps its last request's time for each process, and corkserve the latest of all.
    assert {(name, labels - {"pid"}) for name, labels in theirs} - ours == set()
    expected = {"bentoml_service_adaptive_batch_size_bucket", "shop_orders_total", "shop_extra"}
    assert expected <= {name for name, _ in theirs}
