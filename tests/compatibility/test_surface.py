"""Code that was written for BentoML's packaging and cloud imports, serves, and is told so."""

import importlib

import prometheus_client
import pytest
from starlette.testclient import TestClient

import corkserve as bentoml
from corkserve.exceptions import ConfigurationError, UnsupportedFeature


def test_packaging_arguments_get_no_notice(caplog):
    with bentoml.importing():
        import json

    image = bentoml.images.Image(python_version="3.11").python_packages("torch").run("true")

    @bentoml.service(image=image, labels={"owner": "search"})
    class Packaged:
        @bentoml.task(route="/long")
        def job(self, x: int) -> str:
            return json.dumps([x])

    with TestClient(Packaged.to_asgi()) as client:
        assert client.post("/long", json={"x": 1}).text == "[1]"
    assert not [each.message for each in caplog.records if each.levelname == "WARNING"]


@pytest.mark.parametrize("envs", [{"A": "1"}, ["A"], [{"value": "1"}]])
def test_envs_of_another_shape_are_refused(envs):
    with pytest.raises(ConfigurationError, match="envs of Odd must be a list like"):
        bentoml.service(envs=envs)(type("Odd", (), {}))


@pytest.mark.parametrize("name", ["container.build", "deployment.create", "fastai.load_model"])
def test_a_feature_that_is_missing_says_so_when_used(name):
    feature = bentoml
    for part in name.split("."):
        feature = getattr(feature, part)
    with pytest.raises(UnsupportedFeature, match=f"BentoML's {name} is not supported"):
        feature("argument")


def test_every_export_resolves_and_a_misspelt_one_does_not():
    assert all(getattr(bentoml, name) is not None for name in bentoml.__all__)
    assert not hasattr(bentoml, "servise")


@pytest.mark.parametrize(
    "path",
    [
        "exceptions.BentoMLException",
        "images.PythonImage",
        "io.NumpyNdarray",
        "legacy.Runner",
        "models.HuggingFaceModel",
        "validators.ContentType",
    ],
)
def test_submodules_can_be_imported_from(path):
    module, name = path.split(".")
    assert callable(getattr(importlib.import_module(f"corkserve.{module}"), name))


def test_metrics_is_prometheus_client():
    from corkserve.metrics import Histogram

    assert Histogram is prometheus_client.Histogram
