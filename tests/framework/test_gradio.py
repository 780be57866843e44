"""A real Gradio app on a service. Gradio has an environment of its own, installed on first use."""

import subprocess

import pytest

from benchmarks.peers import python_of
from tests.support.browser import chromium
from tests.support.serving import PATIENCE_S, ROOT, serve_source, wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

SOURCE = """
    import bentoml
    import gradio as gr

    def shout(text, file):
        suffix = open(file).read() if file else ""
        return bentoml.get_current_service().shout([text + suffix])[0]

    theme = gr.themes.Base(font=["sans-serif"], font_mono=["monospace"])  # None to download.
    ui = gr.Interface(shout, ["text", "file"], "text", api_name="shout", flagging_mode="never")

    @bentoml.service(workers=2, path_prefix="/v1")
    @bentoml.gradio.mount_gradio_app(ui, path="/ui", theme=theme)
    class Shouter:
        @bentoml.api(batchable=True)
        def shout(self, texts: list[str]) -> list[str]:
            return [text.upper() for text in texts]
"""
CALLS = """
import sys
from gradio_client import Client, handle_file

client = Client(sys.argv[1], verbose=False)
jobs = [client.submit(text, handle_file("suffix.txt"), api_name="/shout") for text in "abcdef"]
print(*(job.result(60) for job in jobs))
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GRADIO_TEMP_DIR": str(tmp_path_factory.mktemp("files")),
        "PYTHONPATH": str(ROOT),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, env):
    command = [python_of("corkserve-gradio"), "-m", "corkserve"]
    folder = tmp_path_factory.mktemp("ui")
    with serve_source(SOURCE, folder, "--api-workers=2", command=command, env=env) as server:
        yield server


def test_gradios_client_uploads_and_calls_through_its_queue_with_two_workers(server, env, tmp_path):
    (tmp_path / "suffix.txt").write_text("z")
    command = [python_of("corkserve-gradio"), "-c", CALLS, f"{server.url}/v1/ui"]
    assert subprocess.check_output(command, cwd=tmp_path, env=env) == b"AZ BZ CZ DZ EZ FZ\n"
    assert server.post("/v1/shout", {"texts": ["a"]}).json() == ["A"]


def test_the_page_works_in_a_browser(server):
    with chromium() as browser:
        # The page names fonts and a script on the internet, and works without them.
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["https://*"]})
        browser.implicitly_wait(PATIENCE_S)
        browser.get(f"{server.url}/v1/ui")
        browser.find_element("css selector", "textarea").send_keys("hello")
        browser.find_element("xpath", "//button[normalize-space()='Submit']").click()
        output = browser.find_element("css selector", "textarea:disabled")
        wait_until(lambda: output.get_property("value") == "HELLO", "the answer is shown")
