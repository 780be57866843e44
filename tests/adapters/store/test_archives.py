"""Archives of folders: they come back whole, and none writes outside its folder."""

import io
import os
import stat
import tarfile
import zipfile

import pytest

from corkserve.adapters.store import archives
from corkserve.exceptions import CorkserveException


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (folder / "empty").mkdir(parents=True)
    (folder / "sub").mkdir()
    (folder / "sub" / "wörter.bin").write_bytes(os.urandom(5000))
    with zipfile.ZipFile(folder / "weights.pt", "w") as weights:
        weights.writestr("data", "1")
    return folder


@pytest.fixture
def target(tmp_path):
    (tmp_path / "box" / "target").mkdir(parents=True)
    return tmp_path / "box" / "target"


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.parametrize("suffix", [*archives.FORMATS, "other"])
def test_a_folder_comes_back_whatever_the_archive_is_called(source, target, tmp_path, suffix):
    archive = tmp_path / "new" / f"a.{suffix}"
    archives.pack(source, archive)
    assert list(archive.parent.iterdir()) == [archive]
    archives.unpack(archive.rename(tmp_path / "download"), target)
    assert contents(target) == contents(source)


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_links_are_packed_as_what_they_point_to(source, target, tmp_path, suffix):
    (source / "linked").symlink_to(source / "sub")
    (source / "soft").symlink_to(source / "weights.pt")
    os.link(source / "weights.pt", source / "hard")
    archives.pack(source, tmp_path / f"a.{suffix}")
    archives.unpack(tmp_path / f"a.{suffix}", target)
    found = contents(target)
    assert found["linked/wörter.bin"] == found["sub/wörter.bin"]
    assert found["soft"] == found["hard"] == found["weights.pt"]


def test_a_failed_pack_leaves_the_earlier_archive(source, tmp_path):
    archive = tmp_path / "out" / "a.tar"
    archives.pack(source, archive)
    before = contents(archive.parent)
    (source / "z").symlink_to("gone")
    with pytest.raises(CorkserveException, match=r"a\.tar could not be written.*source/z"):
        archives.pack(source, archive)
    assert contents(archive.parent) == before
    with pytest.raises(CorkserveException, match="inside the folder"):
        archives.pack(source, source / "a.tar")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../out", tarfile.REGTYPE),
        ("a/../../out", tarfile.DIRTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("device", tarfile.CHRTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_a_tar_is_refused_for_what_could_leave_its_folder(target, tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, ".."
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(CorkserveException, match=f"refused for its entry '{name}'"):
        archives.unpack(tmp_path / "a.tar", target)
    assert contents(target.parent) == {"target": True}


@pytest.mark.parametrize(("name", "kind"), [("../out", stat.S_IFREG), ("link", stat.S_IFLNK)])
def test_a_zip_is_refused_for_the_same(target, tmp_path, name, kind):
    info = zipfile.ZipInfo(name)
    info.external_attr = (kind | 0o644) << 16
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(info, "weights.pt")
    with pytest.raises(CorkserveException, match=f"refused for its entry '{name}'"):
        archives.unpack(tmp_path / "a.zip", target)
    assert contents(target.parent) == {"target": True}


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_a_script_can_still_be_run_but_not_as_its_owner(
    source, target, tmp_path, suffix, monkeypatch
):
    monkeypatch.delattr(tarfile, "data_filter", raising=False)  # As in Debian 12's Python.
    (source / "run.sh").touch()
    (source / "run.sh").chmod(0o4577)
    archives.pack(source, tmp_path / f"a.{suffix}")
    archives.unpack(tmp_path / f"a.{suffix}", target)
    assert stat.S_IMODE((target / "run.sh").stat().st_mode) == 0o755


def test_an_absolute_name_lands_inside_the_folder(target, tmp_path):
    outside = str(target.parent / "out")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo(outside), io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(outside + "2", "")
    for name in ("a.tar", "a.zip"):
        archives.unpack(tmp_path / name, target)
    assert list(target.parent.iterdir()) == [target]
    assert {p.name for p in target.rglob("*") if p.is_file()} == {"out", "out2"}


@pytest.mark.parametrize("suffix", ["tar", "gz", "xz", "bz2", "zip"])
@pytest.mark.parametrize("kept_bytes", [0, 1536, 3000])
def test_an_archive_that_was_cut_short_is_an_error(source, target, tmp_path, suffix, kept_bytes):
    archive = tmp_path / f"a.{suffix}"
    archives.pack(source, archive)
    os.truncate(archive, kept_bytes)  # In a tar, 1536 is between two entries.
    with pytest.raises(CorkserveException, match=r"cannot be read .* copy it again"):
        archives.unpack(archive, target)


@pytest.mark.parametrize("suffix", ["gz", "xz", "zip"])
def test_a_changed_byte_is_an_error(source, target, tmp_path, suffix):
    archive = tmp_path / f"a.{suffix}"
    archives.pack(source, archive)
    data = bytearray(archive.read_bytes())
    data[len(data) // 2] ^= 1
    archive.write_bytes(data)
    with pytest.raises(CorkserveException, match=f"a.{suffix}"):
        archives.unpack(archive, target)
