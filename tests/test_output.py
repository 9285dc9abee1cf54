"""Outputs arrive whole or not at all, and replace only what they may."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import WriteError, staging, write_text, writing


def write_folder(path, text, **options):
    with staging(path, **options) as staged:
        (staged / "inner").mkdir(parents=True)
        (staged / "inner" / text).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_file_appears_only_when_whole_and_with_the_usual_permissions(tmp_path):
    path = tmp_path / "new" / ("n" * 255)
    with writing(path) as stream:
        stream.write(b"whole")
        assert not path.exists()
    assert contents(tmp_path) == {path.name: "whole"}
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_overlapping_writers_leave_the_later_ones_whole_file(tmp_path):
    with writing(tmp_path / "out", replace=True) as stream:
        stream.write(b"long ")
        write_text(tmp_path / "out", "short", replace=True)
        stream.write(b"text")
    assert contents(tmp_path) == {"out": "long text"}


@pytest.mark.parametrize("write", [write_text, write_folder])
def test_of_many_writers_that_may_not_replace_one_wins(tmp_path, write):
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(write, tmp_path / "out", str(number)) for number in range(8)]
    (winner,) = [str(number) for number, job in enumerate(jobs) if not job.exception()]
    assert sum(isinstance(job.exception(), RefusalError) for job in jobs) == 7
    assert list(contents(tmp_path).values()) == [winner]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_writer_that_ends_at_any_moment_leaves_the_whole_file_or_none(
    tmp_path, monkeypatch, has_links
):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", no_links)
    path, seen, profiler = tmp_path / "out", set(), sys.getprofile()
    sys.setprofile(lambda *_: seen.add(path.read_text() if path.exists() else None))
    try:
        write_text(path, "whole")
    finally:
        sys.setprofile(profiler)
    assert seen == {None, "whole"}
    assert contents(tmp_path) == {"out": "whole"}


def test_only_a_file_that_is_ours_is_replaced(tmp_path):
    path = tmp_path / "page"
    for text in ("ours 1", "ours 2", "theirs"):
        write_text(path, text, replace=lambda old: old.read_text().startswith("ours"))
    with pytest.raises(RefusalError, match="page exists already"):
        write_text(path, "ours 3", replace=lambda old: old.read_text().startswith("ours"))
    assert contents(tmp_path) == {"page": "theirs"}


def test_a_folder_takes_an_empty_one_and_replaces_a_full_one_only_if_it_may(tmp_path):
    (tmp_path / "out").mkdir()
    write_folder(tmp_path / "out", "first")
    with pytest.raises(RefusalError, match="out exists already"):
        write_folder(tmp_path / "out", "second")
    assert contents(tmp_path) == {"first": "first"}
    write_folder(tmp_path / "out", "third", replace=True)
    assert contents(tmp_path) == {"third": "third"}


@pytest.mark.parametrize("write", [write_text, write_folder])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_full_disk_is_named_and_leaves_the_old_output(tmp_path, monkeypatch, write, wrapped):
    def full(_):
        fault = OSError(errno.ENOSPC, "No space left")
        if wrapped:
            raise RuntimeError("as torch.save says it") from fault
        raise fault

    write(tmp_path / "out", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(WriteError) as caught:
        write(tmp_path / "out", "new", replace=True)
    assert str(caught.value) == f"Cannot write {tmp_path / 'out'}: No space left."
    assert list(contents(tmp_path).values()) == ["old"]


def test_a_file_never_replaces_a_folder(tmp_path):
    write_folder(tmp_path / "out", "kept")
    with pytest.raises(WriteError, match=r"Cannot write .*out"):
        write_text(tmp_path / "out", "text", replace=True)
    assert contents(tmp_path) == {"kept": "kept"}
