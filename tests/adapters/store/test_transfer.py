"""Models go from one store to another. The archives in exported/ are never made again."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import corkserve
from corkserve import exceptions, models, picklable_model
from corkserve.adapters.store import archives
from tests.compatibility import trained_models as trained

pytestmark = pytest.mark.usefixtures("home")
EXPORTED = Path(__file__).parent / "exported"


@pytest.fixture
def saved(home):
    return picklable_model.save_model("m:1", [1, 2], labels={"a": "b"}, custom_objects={"c": 3})


@pytest.mark.parametrize(
    ("path", "output_format", "written"),
    [
        (".", None, "m-1.bentomodel"),
        ("new/", "zip", "new/m-1.zip"),
        ("m.v1", None, "m.v1.bentomodel"),
        ("m.tar.gz", None, "m.tar.gz"),
        ("m.tgz", None, "m.tgz"),
        ("m", "tar", "m"),
    ],
)
def test_a_model_arrives_as_it_left(saved, tmp_path, monkeypatch, path, output_format, written):
    monkeypatch.chdir(tmp_path)
    assert models.export_model("m", path, output_format) == str(tmp_path / written)
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path / "other"))
    imported = models.import_model(written)
    assert imported.path == str(tmp_path / "other/corkserve-models/m/1")
    assert (imported.info, imported.custom_objects) == (saved.info, {"c": 3})
    assert imported.load_model() == [1, 2]


def test_importing_again_changes_nothing_and_never_replaces_a_model(saved, tmp_path):
    archive = models.export_model("m", tmp_path)
    assert models.import_model(archive).path == saved.path
    models.delete("m")
    picklable_model.save_model("m:1", "other")
    with pytest.raises(exceptions.CorkserveException, match="m:1 is in the store already"):
        models.import_model(archive)
    assert picklable_model.load_model("m:1") == "other"


def test_a_copied_folder_is_imported_and_an_older_model_is_not_the_latest(saved, tmp_path):
    copy = shutil.copytree(saved.path, tmp_path / "copy")
    copy.chmod(0o555)
    models.delete("m")
    newer = picklable_model.save_model("m:10", "newer")
    assert models.import_model(copy).load_model() == [1, 2]
    assert models.get("m") == newer
    assert os.stat(models.get("m:1").path).st_mode & stat.S_IWUSR  # Or it could not be deleted.


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: m", "name: ../../m", r"m\.tar/model.yaml is damaged.*cannot be a model's name"),
        ("version: '1'", "version: latest", "'latest'"),
        ("format_version: 1", "format_version: 2", "Upgrade corkserve"),
        ("", None, "not an exported model"),
    ],
)
def test_a_bad_archive_leaves_the_store_as_it_was(saved, home, tmp_path, old, new, message):
    manifest = Path(saved.path_of("model.yaml"))
    if new:
        manifest.write_text(manifest.read_text().replace(old, new))
    else:
        manifest.unlink()
    archives.pack(manifest.parent, tmp_path / "m.tar")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(exceptions.CorkserveException, match=message):
        models.import_model(tmp_path / "m.tar")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_url_or_an_unknown_format_is_refused(saved, tmp_path):
    with pytest.raises(exceptions.UnsupportedFeature, match="local files"):
        models.export_model("m", "s3://bucket/m.bentomodel")
    with pytest.raises(exceptions.CorkserveException, match="'rar' is not one of the formats"):
        models.export_model("m", tmp_path, "rar")
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["bentoml", "corkserve"])
@pytest.mark.parametrize("kind", ["xgboost_booster", "lightgbm_classifier"])
def test_earlier_archives_still_predict_the_same(writer, kind):
    model = models.import_model(EXPORTED / f"{writer}-{kind}.bentomodel")
    assert model.info.module.startswith(writer)
    expected = np.loadtxt(EXPORTED / f"{kind}.txt")
    np.testing.assert_allclose(trained.predictions(corkserve, kind), expected, rtol=1e-5)
