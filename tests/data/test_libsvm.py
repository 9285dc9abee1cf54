import bz2
import gzip
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

from lightning_sdr.data import LibSVMDataModule, libsvm

CLEAN = b"+1 1:0.5 3:2\n-1 2:1.5\n+1\n-1 1:-1 4:0.25\n"
ROWS = [[0.5, 0, 2, 0], [0, 1.5, 0, 0], [0, 0, 0, 0], [-1, 0, 0, 0.25]]
LABELS = [1, 0, 1, 0]
ARCHIVE = bz2.compress(CLEAN)


def prepared(train, test=None, suffix="", **options):
    Path(f"train{suffix}").write_bytes(train)
    if test is not None:
        options["test_file"] = f"test{suffix}"
        Path(f"test{suffix}").write_bytes(test)
    data = LibSVMDataModule(train_file=f"train{suffix}", **options)
    data.prepare_data()
    data.setup("fit")
    return data


def contents(loader):
    rows, labels = zip(*loader, strict=True)
    return torch.cat([part.to_dense() for part in rows]).tolist(), torch.cat(labels).tolist()


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        pytest.param(CLEAN, "", id="clean"),
        pytest.param(gzip.compress(CLEAN), ".gz", id="gzip"),
        pytest.param(bz2.compress(CLEAN), ".BZ2", id="bzip2"),
        pytest.param(CLEAN.replace(b"\n", b"\r\n"), "", id="CRLF"),
        pytest.param(CLEAN.replace(b"\n", b"\r"), "", id="CR"),
        pytest.param(b"\xef\xbb\xbf" + CLEAN.strip(), "", id="BOM"),
        pytest.param(b"# caf\xe9\n\n" + CLEAN.replace(b"\n", b" # note\n \n"), "", id="comments"),
        pytest.param(CLEAN.replace(b" ", b"\t"), "", id="tabs"),
        pytest.param(CLEAN.replace(b"+1", b"4").replace(b"\n-1", b"\n2.5"), "", id="labels"),
        pytest.param(b"1 0:0.5 2:2\n0 1:1.5\n1\n0 0:-1 3:0.25\n", "", id="counted from 0"),
    ],
)
def test_files_as_people_save_them_read_alike(text, suffix):
    data = prepared(text, text, suffix, val_fraction=0, batch_size=3)
    assert data.num_features == 4
    assert contents(data.test_dataloader()) == (ROWS, LABELS)
    training = zip(*contents(data.train_dataloader()), strict=True)
    assert sorted(training) == sorted(zip(ROWS, LABELS, strict=True))


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (CLEAN, b"-1 2:7\n", [0, 7, 0, 0]),
        (CLEAN, b"-1 2:7 5:1 900:1\n", [0, 7, 0, 0]),
        (CLEAN, b"-1 0:1 2:7\n", [0, 7, 0, 0]),
        (CLEAN, b"-1\n", [0, 0, 0, 0]),
        (b"1 0:1\n-1 3:1\n", b"-1 1:7\n", [0, 7, 0, 0]),
    ],
)
def test_a_test_file_takes_the_training_files_columns_and_labels(train, test, expected):
    assert contents(prepared(train, test).test_dataloader()) == ([expected], [0])


def test_a_lone_file_is_split_the_same_way_under_any_run_seed():
    text = "".join(f"{row % 2} 1:{row}\n" for row in range(100)).encode()

    def splits(run_seed, **options):
        torch.manual_seed(run_seed)
        data = prepared(text, **options)
        loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
        return [sorted(row for (row,) in contents(loader)[0]) for loader in loaders]

    train, val, test = splits(0)
    assert (len(train), len(val), len(test)) == (72, 8, 20)
    assert sorted(train + val + test) == list(range(100))
    assert splits(1) == [train, val, test]
    assert splits(0, split_seed=1)[2] != test


def test_an_edited_file_is_read_again():
    prepared(CLEAN, b"-1 2:7\n")
    assert contents(prepared(CLEAN, b"-1 2:8\n").test_dataloader())[0] == [[0, 8, 0, 0]]


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (b"# title\n1 1:1\n-1 2=1\n", "", "train, line 3, is not .*'-1 2=1'"),
        (b"1 3:1 2:1\n", "", "line 1, .*rising indices"),
        (b"1 1:0,5\n", "", "line 1, .*0,5"),
        (b"spam 1:1\n", "", "numeric label"),
        (CLEAN.decode().encode("utf-16"), "", "UTF-8"),
        (CLEAN + b"2 1:1\n", "", "two label values, got 3: -1, 1, 2"),
        (b"1 1:1\n1 2:1\n", "", "two label values, got 1"),
        (b"# nothing\n", "", "no examples"),
        (b"1\n-1\n", "", "no feature"),
        (CLEAN + b"1 1:nan\n", "", "example 5, holds a NaN"),
        (CLEAN + b"1 1:1e99\n", "", "example 5, holds a NaN or an infinite"),
        (b"nan 1:1\n" + CLEAN, "", "example 1, holds a NaN"),
        (CLEAN + b"1 30000001:1\n", "", "30,000,001, above the limit of 30,000,000"),
        (CLEAN + b"1 99999999999999999999:1\n", "", "line 5, .*above the limit of 30,000,000"),
        (CLEAN, ".gz", "train.gz is cut short or not a .gz file"),
        (bz2.compress(CLEAN)[:-9], ".bz2", "train.bz2 is cut short"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_named_with_the_cause(text, suffix, message):
    with pytest.raises(ValueError, match=message):
        prepared(text, suffix=suffix)


def test_a_test_label_that_training_lacks_is_refused():
    with pytest.raises(
        ValueError, match="test has the labels 0, but the training file's are -1, 1"
    ):
        prepared(CLEAN, b"0 1:1\n1 1:1\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a train_file"),
        ({"dataset": "rcv2"}, "dataset must be one of"),
        ({"dataset": "rcv1", "train_file": "train"}, "not both"),
        ({"train_file": "absent"}, "no LIBSVM file at absent"),
        ({"train_file": "train", "test_fraction": 0}, "test_fraction must be"),
        ({"train_file": "train", "test_fraction": 0.99}, "test_fraction 0.99 leaves nothing"),
        ({"train_file": "train", "val_fraction": 1}, "val_fraction 1.0 leaves none"),
    ],
)
def test_bad_arguments_are_named(options, message):
    Path("train").write_bytes(CLEAN)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        LibSVMDataModule(**options).setup("fit")


@pytest.fixture
def site(monkeypatch):
    """Stand in for LIBSVM's site on loopback. `reply` is a status, a stated length and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            status, length, body = server.reply
            self.send_response(status)
            if length is not None:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], (200, len(ARCHIVE), ARCHIVE)
        monkeypatch.setattr(libsvm, "_SITE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("dataset", "files"),
    [
        ("real-sim", ["/real-sim.bz2"]),
        ("news20", ["/news20.binary.bz2"]),
        ("rcv1", ["/rcv1_train.binary.bz2", "/rcv1_test.binary.bz2"]),
    ],
)
def test_a_set_is_downloaded_once(site, dataset, files):
    data = LibSVMDataModule(dataset=dataset)
    data.prepare_data()
    data.prepare_data()
    data.setup("fit")
    assert site.requests == files
    assert data.num_features == 4


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param((200, len(ARCHIVE), ARCHIVE[:30]), id="dropped"),
        pytest.param((200, None, ARCHIVE[:-1]), id="dropped, of unstated length"),
        pytest.param((200, None, b""), id="empty"),
        pytest.param((200, None, b"<html>Sign in</html>"), id="a web page"),
        pytest.param((404, 0, b""), id="missing"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(site, reply):
    data = LibSVMDataModule(dataset="real-sim")
    whole, site.reply = site.reply, reply
    with pytest.raises(OSError, match=r"Could not download .* save that file as data.real-sim.bz2"):
        data.prepare_data()
    assert not list(Path("data").iterdir())
    site.reply = whole
    data.prepare_data()
    assert Path("data/real-sim.bz2").read_bytes() == ARCHIVE
