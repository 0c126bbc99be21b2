"""The one way to write a file, and reading text in any Unicode encoding and compression."""

import ast
import bz2
import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf import console, files
from deepspeech_tf.errors import ProtectedFile, UserError
from helpers import ROOT


@pytest.fixture
def path(tmp_path):
    files.write_text(tmp_path / "out" / "a.srt", "first")
    yield tmp_path / "out" / "a.srt"
    files.forget_inputs()


def python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", f"from deepspeech_tf import files\n{code}", *arguments], cwd=ROOT)


def test_our_unchanged_file_is_replaced_and_keeps_its_mode(path):
    path.chmod(0o600)
    files.write_text(path, "second")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("second", 0o600)
    assert {each.name for each in path.parent.iterdir()} == {"a.srt", files.RECORD_FILE}


def test_an_edit_is_noticed_even_with_the_same_size_and_time(path):
    before = path.stat()
    path.write_text("fixed")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ProtectedFile, match="was changed after"):
        files.write_text(path, "second")
    with pytest.raises(ProtectedFile, match="use another --output"):
        files.require_writable(path, "output", folder=False)
    assert not files.write_or_keep(path, "second")
    files.remove(path)
    assert path.read_text() == "fixed" and len(list(path.parent.iterdir())) == 2


def test_a_renamed_copy_and_another_kind_of_output_are_kept(path):
    backup = shutil.copy(path, path.with_name("b.srt"))
    assert "no record" in files.why_protected(backup)
    assert "another kind" in files.why_protected(path, files.TEST_RESULTS)


def test_identical_bytes_and_empty_files_are_no_conflict(tmp_path):
    for name, content in (("same", "text"), ("empty", "")):
        (tmp_path / name).write_text(content)
        files.write_text(tmp_path / name, "text")
        files.write_text(tmp_path / name, "later")
        assert (tmp_path / name).read_text() == "later"


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_the_record_travels_with_its_folder(path, tmp_path, carry):
    carry(path.parent, tmp_path / "elsewhere")
    files.write_text(tmp_path / "elsewhere" / "a.srt", "second")
    files.remove(tmp_path / "elsewhere" / "a.srt")
    assert not (tmp_path / "elsewhere" / "a.srt").exists()


def test_a_folder_made_again_has_forgotten_its_files(path):
    assert files.why_protected(path) is None
    shutil.rmtree(path.parent)
    files.write_all({path.with_name(name): name for name in "xyz"}, "output_dir")
    path.write_text("first")
    assert "no record" in files.why_protected(path)
    assert files.why_protected(path.with_name("x")) is None


def test_content_vouches_only_for_a_file_without_a_record(tmp_path):
    kind, page = files.Kind("page", lambda path: path.read_text().startswith("ours")), tmp_path / "page"
    page.write_text("ours, from a release")
    files.write_text(page, "ours, new", kind)
    page.write_text("ours, with notes")
    assert not files.write_or_keep(page, "ours, newer", kind)


def test_an_input_is_protected_under_every_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(path, "soft")
    os.symlink("out", "folder")
    os.link(path, "hard")
    files.protect_inputs(["soft"])
    for name in (path, "soft", "hard", "folder/a.srt", "out/../out/./a.srt", "out/new/../a.srt", "/proc/self/cwd/soft"):
        with pytest.raises(ProtectedFile, match="is an input"):
            files.write_text(name, "second")
    assert path.read_text() == "first"


def test_files_that_belong_together_are_written_all_or_none(path):
    path.with_name("mine").write_text("mine")
    with pytest.raises(ProtectedFile, match="--output_dir"):
        files.write_all({path: "second", path.with_name("mine"): "ours"}, "output_dir")
    assert path.read_text() == "first"


def test_an_edit_on_request_neither_gains_nor_loses_ownership(path):
    path.with_name("mine").write_text("mine")
    for each in (path, path.with_name("mine")):
        with files.overwrite(each) as file:
            file.write(b"tuned")
    assert (files.why_protected(path), "no record" in files.why_protected(path.with_name("mine"))) == (None, True)


@pytest.mark.parametrize("moment", ["os.fsync", "os.replace", "os.unlink"])
def test_a_kill_never_makes_our_file_look_foreign(path, moment):
    code = f"import os, sys\n{moment} = lambda *_: os.kill(os.getpid(), 9)\nfiles.write_text(sys.argv[1], 'second')"
    assert python(code, path).wait() == -9
    assert path.read_text() == ("second" if moment == "os.unlink" else "first")
    files.write_text(path, "third")


def test_a_torn_line_in_the_record_spoils_no_other(path):
    with (path.parent / files.RECORD_FILE).open("ab") as record:
        record.write(b'\xff\n[]\n{"name": "a.sr')
    for text in ("second", "third", "fourth"):
        files.write_text(path, text)
    assert path.read_text() == "fourth"


def test_processes_write_to_one_folder_at_once(tmp_path):
    code = (
        "import os, sys\nos.chdir(sys.argv[1])\nfor n in range(30):\n"
        "    for name in ('shared', f'{sys.argv[2]}{n}'): files.write_text(name, f'{sys.argv[2]}{n}')"
    )
    assert [writer.wait() for writer in [python(code, tmp_path, name) for name in "abc"]] == [0, 0, 0]
    assert [files.why_protected(path) for path in tmp_path.glob("[!.]*")] == [None] * 91


def test_each_line_of_the_record_is_read_once(tmp_path, monkeypatch):
    lines, loads = [], json.loads
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(json, "loads", lambda line: lines.append(line) or loads(line))
    for text in ("first", "second"):
        files.write_all({tmp_path / str(number): text for number in range(200)}, "output_dir")
    assert 200 <= len(lines) <= 400


def test_a_stream_is_written_to_and_gets_no_record(path, capfd):
    files.require_writable("/dev/stdout", "output", folder=False)
    files.write_text("/dev/stdout", "a\x1b[2J")
    files.write_text(os.devnull, "b")
    assert capfd.readouterr().out == "a\\u001b[2J"


def test_the_longest_name_can_be_written(tmp_path):
    files.write_text(tmp_path / ("я" * 127), "text")
    assert (tmp_path / ("я" * 127)).read_text() == "text"


# Modules that change files by themselves, each with the reason why that is safe.
OWN_WRITERS = {
    "files.py": "the mechanism",
    "console.py": "the null device",
    "devices/machine.py": "a setting in /proc",
    "export/write.py": "its staging folder; an earlier export is moved, never deleted",
    "export/saved_model.py": "the staging folder",
    "export/folder.py": "the staging folder",
    "checkpoints/exported.py": "a buffer in memory",
    "checkpoints/original/tf1.py": "a temporary folder",
    "checkpoints/archive.py": "members of an archive that the caller has opened",
    "checkpoints/pretrained/base.py": "members of an archive that it has opened through the mechanism",
    "checkpoints/pretrained/hub.py": "a download, in the hub's cache",
    "checkpoints/pretrained/source.py": "a digest, in our cache",
    "data/encoder_cache.py": "a cache, in a folder named by a hash",
    "training/choice.py": "a trial's result, in that cache, under a hash",
    "checkpoints/store.py": "checkpoints, known by their serial names",
    "checkpoints/runlog.py": "the run's log, known by its content",
    "data/manifests/cache.py": "a database, known by its content",
    "decoding/lm/scorer.py": "the scorer that the user asked to tune",
    "self_training/folder.py": "its own folder, and checkpoints that it has first copied there",
    "tools/tuning/trial_store.py": "a search's own folder",
    "tools/tuning/process.py": "appends to a trial's log",
    "tools/tuning/search.py": "a search's own cache",
    "training/trainer.py": "checkpoints that wait to be averaged",
    "training/monitor.py": "TensorBoard's files, whose names are unique",
    "training/distributed/loopback.py": "this process's memory",
}
CHANGING_METHODS = {"write_text", "write_bytes", "unlink", "rename", "touch", "rmdir", "tofile", "overwrite"}
CHANGING_METHODS |= {"symlink_to", "hardlink_to", "create_file_writer", "save_weights", "extractall"}
CHANGING_FUNCTIONS = {
    "os": {"remove", "replace", "renames", "truncate", "link", "symlink"},
    "shutil": {"rmtree", "move", "copy", "copy2", "copyfile", "copytree", "make_archive", "unpack_archive"},
    "np": {"save", "savez", "savez_compressed", "savetxt"},
    "soundfile": {"write"},
    "sqlite3": {"connect"},
    "tf.saved_model": {"save"},
}


def changes_a_file(call):
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if name in ("open", "xopen", "ZipFile", "memmap"):
        modes = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
        texts = [each.value for each in modes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        return any(set(text) <= set("rwaxbt+") and set(text) & set("wax+") for text in texts)
    if name == "replace" and len(call.args) == 1 and not call.keywords:  # Path's: that of str takes two
        return True
    if (owner, name) == ("files", "write_text"):
        return False
    return name in CHANGING_METHODS or name in CHANGING_FUNCTIONS.get(owner, ())


def changes_in(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [ast.unparse(call) for call in calls if changes_a_file(call)]


@pytest.mark.parametrize(
    "code", ["open(p, 'w')", "p.open(mode='ab')", "p.write_text(t)", "p.replace(q)", "os.remove(p)"]
)
def test_the_search_for_writers_finds_them(code):
    assert changes_in(f"{code}; open(p); t.replace(a, b); files.write_text(p, t)") == [code]


def test_no_other_module_writes_past_the_mechanism():
    package = ROOT / "deepspeech_tf"
    found = {str(path.relative_to(package)): changes_in(path.read_text()) for path in package.rglob("*.py")}
    unlisted = {name: calls for name, calls in found.items() if calls and name not in OWN_WRITERS}
    assert not unlisted, "write with files.write_text or files.atomic_write, and delete with files.remove"


PACKERS = [bytes, gzip.compress, bz2.compress, lzma.compress]
WORDS = ["wav_filename,transcript", "été", "ножницы", "我欲食飯", "ሰላም", "\U0001e900\U0001e923\U0001e924"]


@given(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join),
    st.sampled_from([1, 500]),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(PACKERS[:2]),
)
def test_text_reads_the_same_in_any_unicode_encoding(tmp_path_factory, line, repeats, encoding, mark, pack):
    path, text = tmp_path_factory.getbasetemp() / "text", f"a.wav,{line}\n" * repeats
    path.write_bytes(pack((mark + text).encode(encoding)))
    assert files.read_text(path) == text


@pytest.mark.parametrize("pack", PACKERS)
def test_compression_is_known_by_content_and_a_cut_is_noticed(tmp_path, pack):
    path, text = tmp_path / "text.gz", "".join(f"line {number}\n" for number in range(3000))
    path.write_bytes(pack(text.encode()))
    assert files.read_text(path) == text
    if pack is not bytes:
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(UserError, match="unfinished compressed file"):
            files.read_text(path)


@pytest.mark.parametrize(("text", "code_page"), [("été", "cp1252"), ("ножницы", "cp1251"), ("我欲食飯", "big5")])
def test_a_legacy_code_page_is_never_guessed(tmp_path, text, code_page):
    (tmp_path / "text").write_bytes(f"first\n{text}\n".encode(code_page) * 2)
    with pytest.raises(UserError, match=r"line 2: .* legacy code page"):
        files.read_text(tmp_path / "text")


def test_a_table_aligns_wide_characters_and_keeps_text_as_text():
    rows = [["我欲", 1, "[bold]"], ["abcde", 100, "\x1b"]]
    assert console.table(rows, right=[1], indent=2) == "  我欲     1  [bold]\n  abcde  100  \\u001b"


@given(st.text())
def test_escaping_keeps_the_meaning_of_json(text):
    escaped = console.escaped(json.dumps(text, ensure_ascii=False))
    assert json.loads(escaped) == text and not set(escaped) & set("\x1b\x7f\x9b\r\u202e")
