"""The status page in a real browser. Needs chromium and chromedriver on PATH.

With STATUS_SCREENSHOT=docs/images/status.png it also takes the manual's picture.
"""

import contextlib
import os
import time

import pytest

from tests.support.browser import chromium, look_like, unreadable
from tests.support.loading import SEQUENCES, SOURCE, callers
from tests.support.rollouts import Operator, environment, save
from tests.support.serving import ROOT, serve, serve_source, wait_until

pytestmark = pytest.mark.full


def test_the_page_draws_a_loaded_server_and_says_when_it_is_gone(tmp_path):
    picture = os.environ.get("STATUS_SCREENSHOT")
    source = SOURCE.replace("32, max_latency_ms=200", "16, max_latency_ms=600")
    source = source.replace("0.016 + 0.0008", "0.032 + 0.0008")
    with chromium() as browser:

        def count(selector):
            return browser.execute_script(f"return document.querySelectorAll({selector!r}).length")

        def text():
            return browser.execute_script("return document.body.innerText")

        with serve_source(source, tmp_path) as server, contextlib.ExitStack() as load:
            browser.get(f"{server.url}/status")
            wait_until(lambda: "No requests in the last" in text())
            assert "healthy · no findings" in text() and "Embedder.embed" in text()
            for more in (1, 1, 2, 2, 3, 3):
                load.enter_context(callers(server, more))
                time.sleep(1 if picture else 0.3)
            # With many rows each, so that the queue stays long on a busy machine.
            load.enter_context(callers(server, 8, body={"texts": ["a"] * 8}))
            wait_until(lambda: count(".dot") > 10 and count(".bar") > 1 and count(".fitted"))
            assert count("svg") == 5 and "NaN" not in browser.page_source.split("<script>")[0]
            wait_until(lambda: "batching.max_batch_size=32" in text())
            if picture:
                height = browser.execute_script("return document.body.scrollHeight")
                with look_like(browser, 1280, "light", height):
                    browser.save_screenshot(picture)
            requested = "return performance.getEntriesByType('resource').map(each => each.name)"
            assert set(browser.execute_script(requested)) == {f"{server.url}/corkserve/status.json"}
            assert browser.get_log("browser") == []
        wait_until(lambda: "no answer" in text())


def test_a_sequence_shows_its_slots_and_items_and_its_step_has_no_target(tmp_path):
    with serve_source(SEQUENCES, tmp_path) as server, chromium() as browser:

        def cards():
            script = "return [...document.querySelectorAll('#methods > *')].map(s => s.textContent)"
            return browser.execute_script(script)

        browser.get(f"{server.url}/status")
        wait_until(cards)
        with callers(server, 20, "/speak"):
            wait_until(lambda: "batching.max_sequences=16" in browser.page_source)
            wait_until(lambda: "Slots in use8 of 8" in cards()[0])
            sequence, step = cards()
        for text in ("first item within 500 ms", "First item p99", "Between items", "Duration"):
            assert text in sequence
        assert "privatestep" in step and "target" not in step and "batchable" not in sequence
        assert "NaN" not in browser.page_source.split("<script>")[0]
        assert browser.get_log("browser") == []


FLAKY = """
import corkserve

class AnExceptionWithANameThatIsLongerThanMostAre(Exception): ...

@corkserve.service(logging={"access": {"enabled": False}})
class ServiceWithQuiteALongName:
    @corkserve.api(batchable=True)
    def classify_documents_by_topic(self, rows: list[int]) -> list[int]:
        if rows[0] % 5:
            raise AnExceptionWithANameThatIsLongerThanMostAre("confidential")
        return rows
"""


def test_errors_come_first_idle_time_is_a_gap_and_it_all_fits_a_phone(tmp_path):
    with serve_source(FLAKY, tmp_path) as server, chromium() as browser:

        def texts(selector):
            script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
            return browser.execute_script(script, selector)

        for _ in range(2):
            for row in range(50):
                server.post("/classify_documents_by_topic", {"rows": [row]})
            last = server.get("/status.json").json()["at"]
            wait_until(lambda last=last: server.get("/status.json").json()["at"] > last + 2)
        for scheme in ("light", "dark"):
            with look_like(browser, 375, scheme):
                browser.get(f"{server.url}/status")
                wait_until(lambda: "ready" in texts("#health td") and texts("dl"))
                assert unreadable(browser) == []
        assert texts("#state.bad")[0].startswith("failing")
        assert texts("main h3, main h2")[0].startswith("80% of requests fail")
        assert "80 AnExceptionWithANameThatIsLongerThanMostAre (500)" in texts("#health span")
        assert "confidential" not in browser.page_source
        requests, failed = texts("dl div")[:2]
        assert requests.startswith("Requests100 ") and failed == "Failed80 80%"
        assert len(texts("[aria-label='Latency, ms'] :is(.line, .point).cool")) >= 2
        requests, latency, queue = (text for text in texts("svg") if "now" in text)
        assert len({text[text.index("now") :] for text in (requests, latency, queue)}) == 1
        assert browser.get_log("browser") == []


def test_a_rollout_shows_both_sides_and_each_workers_version(tmp_path):
    save(tmp_path, "m:first")
    folder, env = ROOT / "tests" / "rollouts", environment(tmp_path) | {"PYTHONPATH": str(ROOT)}
    with (
        serve("one_service.py", folder, env=env) as server,
        chromium() as browser,
        look_like(browser, 375, "light"),
    ):

        def text():
            return browser.execute_script("return document.getElementById('health').innerText")

        save(tmp_path, "m:second")
        Operator(server).run("start", "m:second", "--share", "50%")
        wait_until(lambda: server.post("/ask", {}).text == "second")
        browser.get(f"{server.url}/status")
        wait_until(lambda: "m:second gets 50% of the requests" in text() and "up " in text())
        assert text().index("Scorer:1\t") < text().rindex("m:first") < text().index("Scorer:1@1")
        assert "canarym:second" in text() and unreadable(browser) == []
        Operator(server).run("rollback")
        wait_until(lambda: "m:second was rolled back" in text() and "@1" not in text())
        assert browser.get_log("browser") == []


def test_names_stay_text(tmp_path):
    with serve_source(SOURCE, tmp_path) as server, chromium() as browser:
        browser.get(f"{server.url}/corkserve/status")
        snapshot, markup = server.get("/status.json").json(), "<img src=x>"
        snapshot["service"] = snapshot["methods"][0]["runner"] = markup
        fields = dict.fromkeys(["severity", "method", "title", "evidence", "fix"], markup)
        snapshot["findings"] = [{**fields, "settings": {markup: markup}}]
        error = {"type": markup, "status": 500, "count": 1}
        counts = dict.fromkeys(["requests", "failed", "refused", "invalid", "left"], 1)
        snapshot["outcomes"] = [{"name": markup, "errors": [error], **counts}]
        snapshot["workers"][0] |= {"runner": markup, "host": markup, "models": [markup]}
        script = "show(arguments[0]); return [document.images.length, document.body.innerText]"
        images, text = browser.execute_script(script, snapshot)
        assert images == 0 and text.count(markup) == 13
