"""Calls each API of kinds.py. As a script, it does so with BentoML's own clients."""

import asyncio
import io
import sys

import numpy as np
import pandas as pd
import PIL.Image


def check(clients, url):
    host, port = url.removeprefix("http://").split(":")
    clients.HTTPClient.wait_until_server_ready(host, int(port))
    with clients.Client.from_url(url) as client:
        assert client.health().status_code == 200 and len(client.endpoints) == 8
        doubled = client.double(np.array([[1, 2]], "float32"))
        assert doubled.tolist() == [[2, 4]] and doubled.dtype == "float32"
        assert client.call("flower", {"petals": 3}) == {"petals": 3}
        assert client.shout("é") == "É"
        assert client.table(pd.DataFrame({"a": [1, 2]})).to_dict("list") == {
            "a": [1, 2],
            "b": [2, 3],
        }
        assert client.series(pd.Series([1, 2])).tolist() == [2, 4]
        image = client.invert(PIL.Image.new("RGB", (3, 2), (10, 20, 30)))
        assert image.size == (3, 2) and image.getpixel((0, 0)) == (245, 235, 225)
        assert client.reverse(io.BytesIO(b"\xffab")).read() == b"ba\xff"
        parts = client.form(rows=np.array([[1, 2]]), note="n")
        assert parts["total"] == ["n", 3] and parts["rows"].tolist() == [[1], [2]]
    asyncio.run(check_async(clients, host, int(port)))


async def check_async(clients, host, port):
    await clients.AsyncHTTPClient.wait_until_server_ready(host, port)
    async with await clients.AsyncClient.from_url(f"{host}:{port}") as client:
        assert (await client.health()).status_code == 200
        assert await asyncio.gather(*map(client.shout, "abc")) == ["A", "B", "C"]
        [failure] = await asyncio.gather(client.flower({"petals": 0}), return_exceptions=True)
        assert isinstance(failure, Exception) and "no such flower" in str(failure)


if __name__ == "__main__":
    import bentoml.client

    check(bentoml.client, sys.argv[1])
