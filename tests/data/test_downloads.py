"""Data sets by name, from a server on loopback, and archives."""

import hashlib
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest

import dlcore as dl
from dlcore.data import downloads, load
from tests.data.helpers import cifar_folder, class_folders, idx_folder, pixels, write


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `.folder`. Every name in the catalogue leads here, and nowhere else."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def publish(name, mirrors=("",)):
        files = {f.name: hashlib.md5(f.read_bytes()).hexdigest() for f in folder.iterdir()}
        assert files.keys() == downloads.CATALOGUE[name].files.keys()
        downloads.CATALOGUE[name] = downloads.Download([url + path for path in mirrors], files)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        url = f"http://127.0.0.1:{http.server_port}/"
        for name, entry in downloads.CATALOGUE.items():
            monkeypatch.setitem(downloads.CATALOGUE, name, downloads.Download([url], entry.files))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 600)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(folder=folder, requests=requests, publish=publish, http=http)
        http.shutdown()


def test_a_set_is_downloaded_once_from_the_first_mirror_that_has_it(server, capsys):
    images, _ = idx_folder(server.folder)["train"]
    server.publish("mnist", mirrors=("gone/", ""))
    for name in ("mnist", "MNIST"):
        np.testing.assert_array_equal(pixels(load(name).train)[..., 0], images)
    assert len(server.requests) == 8 and "100%" in capsys.readouterr().err


def test_sets_with_the_same_file_names_are_kept_apart(server):
    for name, compress in (("mnist", bytes), ("fashion-mnist", lambda raw: raw[:-1] + b"\1")):
        idx_folder(server.folder, compress=compress)
        server.publish(name)
        load(name)
    assert load("mnist").val.fingerprint() != load("Fashion_MNIST").val.fingerprint()
    assert len(server.requests) == 8


@pytest.mark.parametrize(
    "name, make, classes",
    [
        ("cifar10", cifar_folder, ["airplane", "automobile", "bird"]),
        ("imagenette", class_folders, ["cat", "dog"]),
        ("tiny-imagenet", class_folders, ["cat", "dog"]),
    ],
)
def test_archives_are_unpacked_once(server, tmp_path, name, make, classes):
    make(tmp_path / "content" / "inner")
    (file,) = downloads.CATALOGUE[name].files
    kind = "zip" if file.endswith(".zip") else "gztar"
    shutil.move(
        shutil.make_archive(tmp_path / "a", kind, tmp_path / "content"), server.folder / file
    )
    server.publish(name)
    assert load(name).classes == load(name).classes == classes
    assert len(server.requests) == 1


def test_a_wrong_download_is_refused_and_not_kept(server, tmp_path):
    idx_folder(server.folder)
    with pytest.raises(dl.InputError, match="wrong checksum"):
        load("mnist")
    assert [path.suffix for path in tmp_path.glob("cache/datasets/mnist/*")] in ([], [".lock"])


def test_a_damaged_copy_is_downloaded_again(server, tmp_path):
    idx_folder(server.folder)
    server.publish("mnist")
    before = load("mnist").train.fingerprint()
    write(tmp_path / "cache/datasets/mnist/train-images-idx3-ubyte.gz", "<html>")
    assert load("mnist").train.fingerprint() == before and len(server.requests) == 5


def test_offline_the_message_says_which_files_to_put_where(server, tmp_path):
    idx_folder(server.folder)
    server.publish("mnist")
    server.http.verify_request = lambda *_: False  # every connection is dropped
    with pytest.raises(dl.InputError, match="cannot download mnist: no connection") as error:
        load("mnist")
    folder = tmp_path / "cache" / "datasets" / "mnist"
    for path in server.folder.iterdir():
        assert path.name in str(error.value) and str(folder) in str(error.value)
        shutil.copy(path, folder)
    assert len(load("mnist").train) == 12


def test_a_folder_with_the_name_of_a_set_is_used_and_shown_as_a_path(server, tmp_path, monkeypatch):
    idx_folder(tmp_path / "mnist")
    monkeypatch.chdir(tmp_path)
    assert load("mnist").description.startswith("./mnist: 12 training") and not server.requests


def tar_with(path, name, size=0, **attributes):
    member = tarfile.TarInfo(name)
    for key, value in {"size": size, **attributes}.items():
        setattr(member, key, value)
    return write(path, member.tobuf() + bytes(1024))


def zip_with(path, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, "")
    return path


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda at: tar_with(at / "a.tar", "cat/../../../../../escaped"), "outside"),
        (lambda at: tar_with(at / "a.tar", str(at / "escaped")), "outside"),
        (lambda at: tar_with(at / "a.tar", "link", type=tarfile.SYMTYPE, linkname=".."), "a link"),
        (lambda at: zip_with(at / "a.zip", "../../../../escaped"), "outside"),
        (lambda at: zip_with(at / "a.zip", "..\\escaped"), "outside"),
        (lambda at: tar_with(at / "a.tar", "huge", 2**60), "disk space"),
        (lambda at: tar_with(at / "a.tar", "short", 5000), "download it again"),
        (lambda at: write(at / "a.zip", "<html>"), "download it again"),
        (lambda at: write(at / "a.tgz", "<html>"), "download it again"),
    ],
)
def test_a_bad_archive_leaves_nothing_behind(tmp_path, make, cause):
    archive = make(tmp_path)
    with pytest.raises(dl.InputError, match=f"{archive.name}.*{cause}"):
        load(archive)
    written = {path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"}
    assert written == {archive}


def test_a_changed_archive_is_unpacked_afresh(tmp_path):
    for count in (2, 3):
        root = class_folders(tmp_path / "pets", count)
        assert len(load(shutil.make_archive(root, "zip", root)).whole) == 2 * count
