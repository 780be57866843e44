import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, as the only one."""
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("BENTOML_HOME", raising=False)
    return tmp_path / "home"
