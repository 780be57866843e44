"""One BentoML 1.1 service on BentoML and on corkserve, with only its imports changed.

No runner raises here: BentoML 1.4.40 then sends no reply until the request times out.
"""

import io

import PIL.Image
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.differential import both

pytestmark = pytest.mark.full

SOURCE = """
    from http import HTTPStatus

    import numpy as np
    import pydantic
    from fastapi import FastAPI

    import bentoml
    from bentoml.exceptions import BadInput, BentoMLException, NotFound, ServiceUnavailable
    from bentoml.io import JSON, File, Image, Multipart, NumpyNdarray, PandasDataFrame
    from bentoml.io import PandasSeries, Text

    class Maths(bentoml.legacy.Runnable):
        SUPPORTED_RESOURCES = ("cpu",)
        SUPPORTS_CPU_MULTI_THREADING = True

        def __init__(self, factor):
            self.factor = factor

        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=0)
        def mix(self, left, right):
            return left * self.factor + right

        @bentoml.legacy.Runnable.method(batchable=False)
        async def spell(self, word):
            for letter in word:
                yield letter

    maths = bentoml.legacy.Runner(Maths, runnable_init_params={"factor": 3}, max_batch_size=10)
    svc = bentoml.legacy.Service("maths", runners=[maths])

    class Flower(pydantic.BaseModel):
        petals: int
        name: str = "iris"

    @svc.api(input=NumpyNdarray(dtype="float32", shape=(-1, 2)), output=NumpyNdarray())
    def mix(rows):
        return maths.mix.run(rows, right=rows)

    @svc.api(input=NumpyNdarray(shape=(-1, 2), enforce_shape=True), output=JSON(), route="v1/rows")
    async def strict(rows):
        return {"rows": await maths.mix.async_run(rows, rows), "dtype": str(rows.dtype)}

    @svc.api(input=NumpyNdarray(), output=NumpyNdarray(dtype="str"))
    def labels(rows):
        return rows

    @svc.api(input=JSON(pydantic_model=Flower), output=JSON(), name="flower")
    def named_otherwise(flower):
        return flower if flower.petals else None

    @svc.api(input=Text(), output=Text())
    def shout(text, ctx):
        ctx.response.status_code = 202
        ctx.response.headers["x-greeting"] = ctx.state["greeting"]
        return text.upper() + ctx.request.headers.get("x-suffix", "")

    @svc.on_startup
    def greet(ctx):
        ctx.state["greeting"] = "hello"

    @svc.api(input=Text(), output=Text())
    async def spell(word):
        return maths.spell.async_stream(word)

    @svc.api(input=PandasDataFrame(), output=PandasDataFrame())
    def table(frame):
        return frame.assign(types=",".join(dtype.kind for dtype in frame.dtypes))

    @svc.api(
        input=PandasDataFrame(orient="values", columns=["a", "b"], apply_column_names=True),
        output=PandasDataFrame(default_format="csv"),
    )
    def csv(frame):
        return frame

    @svc.api(input=PandasSeries(), output=PandasSeries())
    def series(values):
        return values * 2

    @svc.api(input=Image(), output=Image(mime_type="image/png"))
    def invert(image):
        return 255 - np.asarray(image)

    @svc.api(input=File(), output=File(mime_type="application/pdf"))
    def reverse(file):
        return file.read()[::-1]

    @svc.api(input=Multipart(rows=NumpyNdarray(), note=Text(), file=File()), output=JSON())
    def form(rows, note, file):
        return [rows, note, file.read().decode()]

    @svc.api(input=Text(), output=JSON())
    async def fail(how):
        raise {
            "input": BadInput("no good"),
            "missing": NotFound("no such thing"),
            "denied": BentoMLException("a secret", error_code=HTTPStatus.FORBIDDEN),
            "busy": ServiceUnavailable("a secret"),
            "base": BentoMLException("a secret"),
        }[how]

    app = FastAPI()

    @app.get("/mix/{n}")
    async def mounted(n: int):
        return (await maths.mix.async_run(np.array([n]), np.array([1]))).tolist()

    svc.mount_asgi_app(app, "/extra")
"""


def png():
    PIL.Image.new("RGB", (3, 2), (10, 20, 30)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def typed(body, content_type):
    return {"content": body, "headers": {"content-type": content_type}}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with both(SOURCE, tmp_path_factory.mktemp("legacy"), target="service:svc") as pair:
        yield pair


@pytest.mark.parametrize(
    ("path", "status", "options"),
    [
        ("/mix", 200, {"json": [[1, 2.5], [3, 4]]}),
        ("/mix", 200, {"json": [1, 2, 3, 4]}),
        ("/mix", 200, {"json": [1, 2, 3]}),
        ("/v1/rows", 200, {"json": [[1, 2]]}),
        ("/v1/rows", 400, {"json": [1, 2]}),
        ("/flower", 200, {"json": {"petals": "5", "extra": 1}}),
        ("/flower", 200, {"json": {"petals": 0}}),
        ("/labels", 200, {"json": [[4, 20]]}),
        ("/labels", 200, {"json": [0.5]}),
        ("/flower", 400, {"content": "{"}),
        ("/shout", 202, {"content": "né", "headers": {"x-suffix": "!"}}),
        ("/spell", 200, {"content": "cork"}),
        ("/table", 200, {"json": [{"a": 1, "b": "2", "c": 0.5}, {"a": 2, "b": "3", "c": None}]}),
        ("/table", 200, typed("a,b\r\n1,x\r\n", "text/csv")),
        ("/csv", 200, {"json": [[1, 2]]}),
        ("/series", 200, {"json": [1, 2.5]}),
        ("/invert", 200, typed(png(), "image/png")),
        ("/invert", 200, {"files": {"any": ("a.png", png(), "image/png")}}),
        ("/reverse", 200, typed(b"\0\1\xff", "application/octet-stream")),
        ("/reverse", 200, {"files": {"any": ("a.bin", b"ab")}}),
        ("/form", 200, {"data": {"note": "hi", "rows": "[1]"}, "files": {"file": ("a", b"x")}}),
        ("/fail", 400, {"content": "input"}),
        ("/fail", 404, {"content": "missing"}),
        ("/fail", 403, {"content": "denied"}),
        ("/fail", 503, {"content": "busy"}),
        ("/fail", 500, {"content": "base"}),
    ],
)
def test_statuses_bodies_and_headers_agree(pair, path, status, options):
    pair.agree("POST", path, **options)
    theirs, ours = pair.send("POST", path, **options)
    assert ours.status_code == status
    for header in ("content-type", "content-disposition", "x-greeting"):
        assert ours.headers.get(header) == theirs.headers.get(header)


@pytest.mark.parametrize("path", ["/livez", "/readyz", "/schema.json", "/mix", "/extra/mix/2"])
def test_other_routes_agree(pair, path):
    pair.agree("GET", path)


@pytest.mark.parametrize(
    ("path", "options", "statuses"),
    [
        # Only the wording differs.
        ("/flower", {"json": {}}, (400, 400)),
        ("/invert", typed(b"no image", "image/png"), (400, 400)),
        ("/invert", typed(png(), "text/plain"), (400, 400)),
        ("/fail", {"content": "anything else"}, (500, 500)),
        # The caller's fault, which BentoML reports as its own.
        ("/mix", {"content": "[1,"}, (500, 400)),
        ("/table", {"content": "nonsense"}, (500, 400)),
        ("/form", {"json": {}}, (500, 400)),
    ],
)
def test_the_intended_differences(pair, path, options, statuses):
    theirs, ours = pair.send("POST", path, **options)
    assert (theirs.status_code, ours.status_code) == statuses
    assert type(theirs.json()) is type(ours.json()) is str


def test_metric_names_and_labels_agree(pair):
    """But for `pid`: BentoML has a last-request time for each process, and corkserve has one."""

    def series(server):
        server.post("/mix", json=[[1, 2]])
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {
            (sample.name, *sorted(item for item in sample.labels.items() if item[0] != "pid"))
            for family in families
            for sample in family.samples
            if sample.labels.get("endpoint", "/mix") == "/mix"
            and sample.labels.get("http_response_code", "200") == "200"
            and not sample.name.endswith("_created")
        }

    theirs = series(pair.theirs)
    assert {"bentoml_api_server_request_total", "bentoml_runner_request_total"} < {
        s[0] for s in theirs
    }
    assert theirs - series(pair.ours) == set()
