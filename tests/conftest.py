import os

import pytest

pytest.register_assert_rewrite("tests.support")

# The developer's own settings must not reach the servers under test.
for name in [name for name in os.environ if name.startswith(("BENTOML_", "CORKSERVE_"))]:
    del os.environ[name]
