"""A cache that is stale, half-written, damaged, full or locked costs time, and never gives a wrong value."""

import contextlib
import os
import sqlite3
import subprocess
import sys

import pytest

from deepspeech_tf import console
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.manifests import cache as cache_module
from deepspeech_tf.data.manifests.cache import ClipCache
from deepspeech_tf.data.manifests.sample import Sample

VALUE = b"features" * 2000


@pytest.fixture
def clips(tmp_path):
    console.configure(log_level=1)
    for name in "abc":
        (tmp_path / name).write_text(name)
    return [Sample(str(tmp_path / name), name, "set.csv", 2) for name in "abc"]


@pytest.fixture
def path(tmp_path, clips):
    """A cache that holds the first clip."""
    with contextlib.closing(ClipCache(tmp_path / "cache.sqlite", "settings")) as cache:
        cache.put([(clips[0], VALUE)])
    return cache.path


def stored(path, clips, settings="settings"):
    with contextlib.closing(ClipCache(path, settings)) as cache:
        return cache.get_many(clips)


def test_a_value_is_stale_once_its_clip_or_the_settings_change(path, clips):
    assert stored(path, clips * 400) == [VALUE, None, None] * 400
    assert stored(path, clips[:1], "other settings") == [None]
    status = os.stat(clips[0].path)
    while os.stat(clips[0].path).st_ctime_ns == status.st_ctime_ns:  # as `cp -p` of a file of the same size
        path.with_name("a").write_text("z")
        os.utime(clips[0].path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stored(path, clips[:1]) == [None]


@pytest.mark.parametrize("change", [os.remove, lambda path: os.truncate(path, 9)], ids=["vanishes", "changes"])
def test_a_clip_that_changes_while_it_is_read_is_not_kept(path, clips, change):
    with contextlib.closing(ClipCache(path, "settings")) as cache:
        assert cache.get(clips[1]) is None
        change(clips[1].path)
        cache.put([(clips[1], b"of the old audio")])
        assert cache.get(clips[1]) is None


def test_a_spoilt_value_is_announced_and_renewed(path, clips, capsys):
    path.write_bytes(path.read_bytes().replace(b"features" * 9, bytes(72), 1))
    with contextlib.closing(ClipCache(path, "settings")) as cache:
        assert cache.get(clips[0]) is None
        cache.put([(clips[0], VALUE)])
    assert stored(path, clips[:1]) == [VALUE]
    assert capsys.readouterr().err.count("holds damaged entries") == 1


def test_what_an_earlier_reader_stored_is_renewed(path, clips, monkeypatch):
    monkeypatch.setattr(reading, "VERSION", reading.VERSION + 1)
    assert stored(path, clips[:1]) == [None]


@pytest.mark.parametrize("is_database", [True, False])
def test_somebody_elses_file_is_left_alone(clips, tmp_path, capsys, is_database):
    theirs = tmp_path / "notes.sqlite"
    if is_database:
        with contextlib.closing(sqlite3.connect(theirs)) as database:
            database.execute("CREATE TABLE notes (words)")
    else:
        theirs.write_text("my notes\n" * 100)
    before = theirs.read_bytes()
    with contextlib.closing(ClipCache(theirs, "settings")) as cache:
        cache.put([(clips[0], VALUE)])
    assert theirs.read_bytes() == before
    assert "notes.sqlite" in capsys.readouterr().err


@pytest.mark.parametrize("kept", [100, 5000, 14000])
def test_a_cut_file_is_announced_once_and_left_alone(path, clips, capsys, kept):
    os.truncate(path, kept)
    with contextlib.closing(ClipCache(path, "settings")) as cache:
        assert [cache.get(clip) for clip in clips] == [None] * 3
        cache.put([(clips[1], VALUE)])
    assert capsys.readouterr().err.count("If it is damaged, delete it") == 1
    assert path.stat().st_size == kept


def test_a_writer_that_is_killed_leaves_the_cache_as_it_was(path, clips):
    program = (
        "import os, sqlite3, sys; database = sqlite3.connect(sys.argv[1]); database.execute('PRAGMA cache_size = 1');"
        "database.execute('UPDATE clips_v1 SET value = zeroblob(900000)'); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", program, path], check=False)
    assert path.stat().st_size > 800_000
    assert stored(path, clips) == [VALUE, None, None]


@pytest.mark.parametrize(("lock", "found"), [("EXCLUSIVE", None), ("IMMEDIATE", VALUE)], ids=["reads", "writes"])
def test_a_locked_cache_is_waited_for_only_once(path, clips, capsys, monkeypatch, lock, found):
    monkeypatch.setattr(cache_module, "LOCK_WAIT_S", 0.05)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute(f"BEGIN {lock}")
        with contextlib.closing(ClipCache(path, "settings")) as cache:
            for clip in clips[1:]:
                cache.put([(clip, VALUE)])
            assert cache.get(clips[0]) == found
    notices = capsys.readouterr().err
    assert (notices.count("Another program holds it"), "delete" in notices) == (1, False)


def test_a_full_cache_still_serves_what_it_has(path, clips, capsys):
    with contextlib.closing(ClipCache(path, "settings")) as cache:
        cache._database.execute("PRAGMA max_page_count = 1")  # SQLite then fails as on a full disk
        cache.put([(clips[1], VALUE)])
        assert cache.get_many(clips) == [VALUE, None, None]
    assert "Free some space" in capsys.readouterr().err
