import os

import pytest

pytest.register_assert_rewrite("tests.support")

# The developer's own settings must not reach the servers under test.
for name in [name for name in os.environ if name.startswith(("BENTOML_", "CORKSERVE_"))]:
    del os.environ[name]


@pytest.fixture(scope="module")
def gate():
    """Holds the models of a module's servers: start them with `env=gate.env`."""
    from tests.support.gate import Gate  # After its asserts are set to be rewritten.

    with Gate() as gate:
        yield gate
