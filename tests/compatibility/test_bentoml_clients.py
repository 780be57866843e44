"""BentoML's own clients, in BentoML's environment, call shop.py on corkserve."""

import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.peers import python_of
from tests.support.differential import bentoml_environment
from tests.support.serving import PATIENCE_S, serve_source

pytestmark = pytest.mark.full

CALLER = """
import asyncio, inspect, json, pathlib, sys
import bentoml, numpy as np

url, calls = sys.argv[1], json.loads(sys.argv[2])
note = pathlib.Path("note.txt")
note.write_text("quiet")

async def outcome(client, call):
    try:
        value = eval("client." + call)
        value = await value if inspect.isawaitable(value) else value
        if inspect.isasyncgen(value):
            value = [item async for item in value]
        elif inspect.isgenerator(value):
            value = list(value)
    except bentoml.exceptions.BentoMLException as error:
        return [type(error).__name__, int(error.error_code)]
    if isinstance(value, pathlib.Path):
        return ["file", value.suffix, value.read_text()]
    return ["array", value.tolist()] if isinstance(value, np.ndarray) else value

async def main():
    with bentoml.SyncHTTPClient(url) as client:
        blocking = {call: await outcome(client, call) for call in calls}
    async with bentoml.AsyncHTTPClient(url) as client:
        awaited = {call: await outcome(client, call) for call in calls}
    print(json.dumps({"sync": blocking, "async": awaited}))

asyncio.run(main())
"""
EXPECTED = {
    "text('né', times=2)": "néné",
    "root('quiet')": "QUIET",
    "show_sign()": {"sign": "open", "worker": 1},
    "lengths(['a', 'bcd'])": [1, 3],
    "matrix(np.arange(4))": ["array", [[0, 2], [1, 3]]],
    "doubled([[1, 2]])": ["array", [[2, 4]]],
    "order({'name': 'fig'})": {"name": "fig", "count": 2},
    "search(query='q', limit=2)": ["q", "q"],
    "shout(note, suffix='!')": ["file", ".txt", "QUIET!"],
    "words('one')": ["one"],
    "basket(2)": [{"name": "pear", "count": 0}, {"name": "pear", "count": 1}],
    "text('a', times=-1)": ["InvalidArgument", 400],
    "words('')": ["InvalidArgument", 400],
    "fail('downstream')": ["NotFound", 404],
    "fail('busy')": ["ServiceUnavailable", 503],
    "fail('bug')": ["BentoMLException", 500],
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    source = Path(__file__).with_name("shop.py").read_text()
    with serve_source(source, folder) as server:
        output = subprocess.check_output(
            [python_of("bentoml"), "-c", CALLER, server.url, json.dumps(list(EXPECTED))],
            cwd=folder,
            env=bentoml_environment(folder),
            timeout=PATIENCE_S,
        )
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("client", ["sync", "async"])
@pytest.mark.parametrize("call", EXPECTED)
def test_the_client_gets_what_it_would_from_bentoml(outcomes, client, call):
    assert outcomes[client][call] == EXPECTED[call]
