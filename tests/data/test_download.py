"""Downloading, against a server on loopback."""

import gzip
import hashlib
import io
import sys
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from capsbench.data import download
from capsbench.data.download import Archive, fetch
from capsbench.errors import UserError

from helpers import records, tiny, wait_for

CONTENT = bytes(range(256)) * 100
DATA = Path("data")


def packed(suffix, content=CONTENT):
    out = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(out, "w") as archive:
            archive.writestr("../inner/file", content)
    elif suffix == ".tar.gz":
        with tarfile.open(fileobj=out, mode="w:gz") as archive:
            entry = tarfile.TarInfo("../inner/file")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue() or gzip.compress(content)


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            running.requests.append(self.path)
            body = running.files.get(self.path)
            if body is None:
                return self.send_error(404)
            start = 0 if "whole" in self.path else int(self.headers.get("Range", "=0-").split("=")[1][:-1])
            if start >= len(body):
                return self.send_error(416)
            body, running.sent = body[start:], running.sent + len(body[start:])
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            time.sleep(0.2)
            self.wfile.write(body[:50] if self.path.startswith(("/cut", "/stall")) else body)
            if self.path.startswith("/stall"):
                ended.wait(30)

        def log_message(self, *arguments):
            pass

    running, ended = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    running.files, running.requests, running.url = {}, [], f"http://127.0.0.1:{running.server_port}"
    running.sent = 0
    threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.delenv("CAPSBENCH_MIRROR")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield running
    ended.set()
    running.shutdown()


def archive_at(*mirrors, suffix=".gz"):
    return Archive(f"set/file{suffix}", {"set/file": hashlib.md5(CONTENT).hexdigest()}, mirrors)


@pytest.mark.parametrize("suffix", [".gz", ".zip", ".tar.gz"])
def test_several_at_once_download_once(server, suffix):
    server.files[f"/file{suffix}"] = packed(suffix)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: fetch(archive_at(server.url, suffix=suffix), DATA), range(4)))
    assert (DATA / "set/file").read_bytes() == CONTENT and len(server.requests) == 1
    assert not list(Path().rglob("inner"))


@pytest.mark.parametrize(
    ("mirror", "cause"), [("/absent", "Not Found"), ("/cut", "broken"), ("/stall", "timed out"), ("/other", "MD5")]
)
def test_a_bad_mirror_leaves_no_file_and_the_next_is_tried(server, monkeypatch, mirror, cause):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 1)
    server.files |= {f"{name}/file.gz": packed(".gz") for name in ("/cut", "/stall", "/good")}
    server.files["/other/file.gz"] = packed(".gz", b"a login page")
    with pytest.raises(UserError, match=f"{cause}.*Put file.gz in data/set by hand"):
        fetch(archive_at(server.url + mirror), DATA)
    assert not [path for path in (DATA / "set").iterdir() if path.suffix not in (".lock", ".begun")]
    fetch(archive_at(server.url + mirror, server.url + "/good"), DATA)
    assert (DATA / "set/file").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("mirror", "begun", "requests"),
    [
        ("/ranged", packed(".gz")[:99], 1),
        ("/whole", packed(".gz")[:99], 2),
        ("/ranged", b"x" * 99, 2),
        ("/ranged", b"x" * 9999, 2),
    ],
    ids=["resumed", "range ignored", "spoilt", "too long"],
)
def test_a_broken_download_goes_on_where_it_stopped_or_else_afresh(server, mirror, begun, requests):
    server.files[f"{mirror}/file.gz"] = whole = begun[:10] + packed(".gz")[10:] if begun[0] == 31 else packed(".gz")
    (DATA / "set").mkdir(parents=True), (DATA / "set/file.gz.begun").write_bytes(begun)
    fetch(archive_at(server.url + mirror), DATA)
    assert (DATA / "set/file").read_bytes() == CONTENT and not list(DATA.rglob("*.begun"))
    assert len(server.requests) == requests and (requests > 1 or server.sent == len(whole) - 99)


def test_a_study_with_a_time_limit_trains_on_what_is_here_while_the_rest_downloads(cli, monkeypatch):
    def slow(archive, data_dir):
        trained.append(wait_for(lambda: [record.status for record in records() if record.is_final], 60))
        raise UserError("no network")

    trained = []
    monkeypatch.setattr("capsbench.studies.running.fetch", slow)
    flags = [*tiny(router="none", dataset="cifar10,digits"), "--seeds", 1, "--time-limit", "1h", "--no-mlflow"]
    assert "cifar10 cannot be had" in cli("matrix", *flags, code=1).err and trained == [["done"]]


def test_an_archive_put_there_by_hand_is_unpacked_and_a_damaged_one_is_kept(server):
    (DATA / "set").mkdir(parents=True)
    (DATA / "set/file.gz").write_bytes(packed(".gz")[:-20])
    with pytest.raises(UserError, match=r"file\.gz is damaged"):
        fetch(archive_at(server.url), DATA)
    assert (DATA / "set/file.gz").exists()
    (DATA / "set/file.gz").write_bytes(packed(".gz"))
    fetch(archive_at(server.url), DATA)
    assert (DATA / "set/file").read_bytes() == CONTENT and not server.requests


def test_data_shows_what_is_missing_and_where_to_put_it(cli, monkeypatch):
    monkeypatch.delenv("CAPSBENCH_MIRROR")
    out = " ".join(cli("data").out.split())
    assert "cifar10 missing" in out and "digits present and verified" in out
    assert "affNIST/test.mat.zip from https://" in " ".join(cli("data", "affnist").out.split())


def test_data_fetches_mnist_and_then_notices_damage(cli, server, monkeypatch, real_data):
    for file in (real_data / "MNIST/raw").glob("*-ubyte"):
        server.files[f"/MNIST/raw/{file.name}.gz"] = gzip.compress(file.read_bytes(), compresslevel=1)
    monkeypatch.setenv("CAPSBENCH_MIRROR", server.url)
    assert "present and verified, 60,000" in cli("data", "MNIST", "--fetch").out
    swapped = "raw/t10k-labels-idx1-ubyte"
    (DATA / "MNIST" / swapped).write_bytes((real_data / "FashionMNIST" / swapped).read_bytes())
    assert "t10k-labels-idx1-ubyte is damaged" in cli("run", "--dataset", "multimnist", code=1).err


def test_a_folder_can_be_the_mirror(monkeypatch):
    Path("mirror/set").mkdir(parents=True)
    Path("mirror/set/file.gz").write_bytes(packed(".gz"))
    monkeypatch.setenv("CAPSBENCH_MIRROR", Path("mirror").resolve().as_uri())
    fetch(Archive("set/file.gz", {"set/file": None}, []), DATA)
    assert (DATA / "set/file").read_bytes() == CONTENT


def test_without_pooch_a_missing_data_set_gets_one_message_that_says_what_to_do(server, cli, monkeypatch):
    monkeypatch.setenv("CAPSBENCH_MIRROR", server.url)
    monkeypatch.setitem(sys.modules, "pooch", None)
    err = cli("run", *tiny(dataset="mnist"), "--no-mlflow", code=1).err
    assert err.count("Error:") == 1 and "pooch" in err and "by hand" in err and not server.requests
