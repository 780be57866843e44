"""A start that cannot work says why once, with nothing of the framework's own frames."""

import pytest

from tests.support.serving import serve_source


@pytest.mark.parametrize(
    ("source", "target", "said"),
    [
        ("import nosuchlib", "service.py", ['service.py", line 1', "No module named 'nosuchlib'"]),
        ("def f(:", "service.py", ['service.py", line 1', "SyntaxError"]),
        ("", "elsewhere:Model", ["There is no module 'elsewhere'"]),
    ],
)
def test_a_target_that_cannot_be_loaded(tmp_path, source, target, said):
    with serve_source(source, tmp_path, target=target, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert [server.log.count(text) for text in said] == [1] * len(said), server.log
    assert server.log.count('File "') <= 1, server.log
