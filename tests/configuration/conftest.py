import textwrap

import pytest

from corkserve.configuration.resolve import Declared, resolve
from corkserve.exceptions import ConfigurationError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Resolves `Embedder.embed`, or `declared`, with a real file and only the given variables."""
    monkeypatch.chdir(tmp_path)

    def load(file=None, *, code=(), method=(), declared=None, options=None, flags=(), **environ):
        if file is not None:
            data = textwrap.dedent(file).lstrip("\n").encode() if isinstance(file, str) else file
            (tmp_path / "c.yaml").write_bytes(data)
            environ["BENTOML_CONFIG"] = "c.yaml"
        if options is not None:
            environ["BENTOML_CONFIG_OPTIONS"] = options
        if declared is None:
            declared = [Declared("Embedder", dict(code), {"embed": dict(method)}, "service")]
        return resolve(declared, dict(flags), environ)

    return load


@pytest.fixture
def batching(load):
    """The settings of `Embedder.embed`."""
    return lambda *a, **kw: load(*a, **kw).settings.runners["Embedder"].methods["embed"]


@pytest.fixture
def error(load):
    """The message that the configuration is refused with."""

    def error(*args, **kwargs):
        with pytest.raises(ConfigurationError) as caught:
            load(*args, **kwargs)
        return str(caught.value)

    return error
