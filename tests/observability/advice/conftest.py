import pytest

from tests.support.advice import Advice


@pytest.fixture
def advice(request):
    failed_before = request.session.testsfailed
    yield (advice := Advice(request.param))
    has_failed = request.session.testsfailed > failed_before
    assert advice.was_read or has_failed, f"the test never read the advice of {advice.id}"
