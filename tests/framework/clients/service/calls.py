"""Calls that must work for every pairing of corkserve's and BentoML's clients and servers."""

import asyncio
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image


def call_everything(client, folder):
    assert client.upper(["a", "é"]) == ["A", "É"]
    assert client.say({"text": "a"}, end="?") == "aa?"
    doubled = client.double(np.array([[0.5, 2]]))
    assert (type(doubled), doubled.tolist()) == (np.ndarray, [[1, 4]])
    scores = client.score(np.ones((1, 2)), weights=np.array([2, 3]))
    assert (scores["rows"].tolist(), scores["label"]) == ([[2, 3]], "x int64")
    table = client.total(pd.DataFrame({"a": [1], "b": [2]}))
    assert table.to_dict("records") == [{"a": 1, "b": 2, "total": 3}]

    files = [folder / "a.txt", folder / "b"]
    for file in files:
        file.write_text(file.name)
    joined = client.join(files, between="1")
    assert (joined.read_text(), joined.name.endswith("joined.txt")) == ("a.txt1b", True)
    assert [client.size(file) for file in files] == [5, 1]
    Image.new("RGB", (4, 4), "red").save(folder / "red.png")
    with Image.open(folder / "red.png") as opened:
        for image in (folder / "red.png", opened):
            small = client.shrink(image, width=3)
            assert (small.size, small.getpixel((0, 0))) == ((3, 1), (255, 0, 0))

    assert client.shout('"é"') == '"É"'
    assert "".join(client.words("a é c")) == "aéc"
    assert list(client.prompts(1)) == [{"text": "é", "times": 0}]
    for status, name in {
        400: "InvalidArgument",
        404: "NotFound",
        503: "ServiceUnavailable",
    }.items():
        try:
            client.fail(status)
        except Exception as error:
            assert (type(error).__name__, error.error_code) == (name, status)
            assert ("on purpose" in str(error)) == (status < 500)
        else:
            raise AssertionError(f"no {name}")


async def call_some(client):
    assert await client.upper(["a"]) == ["A"]
    assert (await client.double(np.ones((1, 2)))).tolist() == [[2, 2]]
    assert "".join([word async for word in client.words("a b")]) == "ab"


def check(framework, url):
    with framework.SyncHTTPClient(url) as client, tempfile.TemporaryDirectory() as folder:
        call_everything(client, Path(folder))

    async def check_async():
        async with framework.AsyncHTTPClient(url) as client:
            await call_some(client)

    asyncio.run(check_async())


if __name__ == "__main__":
    import bentoml

    check(bentoml, sys.argv[1])
