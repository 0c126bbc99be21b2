"""import_corpus on files as ELAN, Praat and other programs save them, and the drafts that it reads back."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from praatio import textgrid as praat
from pympi import Elan

from deepspeech_tf.data.importers import lasting_split
from deepspeech_tf.data.importers.elan import read_elan
from deepspeech_tf.data.importers.folder import Recordings
from deepspeech_tf.data.importers.screening import Utterance
from deepspeech_tf.data.importers.sidecars import read_subtitles, read_textgrid
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import formats
from deepspeech_tf.inference.transcript import Transcript, Word
from helpers import DATA, SHARED, needs_shared

SETS = ("train", "dev", "test")
SPOKEN = [(0.5, 2.0, "été un"), (2.5, 4.0, "deux ŋa"), (4.5, 6.0, "trois")]
CLIP = DATA / "en" / "audio" / "train-000.opus"
IN_ONE_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def write(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return Path(name)


def record(name, seconds=8):
    soundfile.write(write(name, b""), 0.3 * np.sin(np.arange(seconds * 16000) / 9), 16000)


def rows(folder="out"):
    found = [row for name in SETS for row in read_csv(f"{folder}/{name}.csv")]
    return sorted(found, key=lambda row: (row.path, row.start or 0))


def said():
    return [(row.start, row.end, row.transcript) for row in rows()]


@pytest.fixture
def run(cli):
    def imported(*words, code=0):
        result = cli(
            "import_corpus", *(words if words and words[0][0] != "-" else ("in", *words)), "--output_dir", "out"
        )
        assert result.code == code, result.err
        return result.out + result.err

    return imported


def eaf(tiers, link='MEDIA_URL="file:///C:/Users/x/talk.wav"', more=""):
    """`tiers` maps a tier's attributes to its (start, end, text). Annotations are a1, a2, ... throughout."""
    slots, body = [], ""
    for attributes, spans in tiers.items():
        body += f'<TIER LINGUISTIC_TYPE_REF="tx" TIER_ID={attributes}>'
        for start, end, words in spans:
            slots += [start, end]
            body += (
                f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{len(slots) // 2}"'
                f' TIME_SLOT_REF1="t{len(slots) - 2}" TIME_SLOT_REF2="t{len(slots) - 1}">'
                f"<ANNOTATION_VALUE>{escape(words)}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>"
            )
        body += "</TIER>"
    order = "".join(f'<TIME_SLOT TIME_SLOT_ID="t{n}" TIME_VALUE="{round(s * 1000)}"/>' for n, s in enumerate(slots))
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT VERSION="3.0"><LICENSE>ours</LICENSE>\n'
        f'<HEADER><MEDIA_DESCRIPTOR MIME_TYPE="audio/x-wav" {link}/></HEADER>\n'
        f"<TIME_ORDER>{order}</TIME_ORDER>\n{body}{more}</ANNOTATION_DOCUMENT>"
    )


def dependent(name, parent, annotations):
    """Each is (id, parent's id, previous id, text)."""
    body = "".join(
        f'<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="{own}" ANNOTATION_REF="{of}" PREVIOUS_ANNOTATION="{previous}">'
        f"<ANNOTATION_VALUE>{words}</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>"
        for own, of, previous, words in annotations
    ).replace(' PREVIOUS_ANNOTATION=""', "")
    return f'<TIER LINGUISTIC_TYPE_REF="{name}" TIER_ID="{name}" PARENT_REF="{parent}">{body}</TIER>'


def grid(spans=SPOKEN, form="long_textgrid", start=0, end=8):
    made = praat.Textgrid()
    made.addTier(praat.IntervalTier("speech", spans, start, end))
    made.addTier(praat.PointTier("tones", [(start + 1, "H")], start, end))
    made.save("grid.tmp", form, includeBlankSpaces=True)
    return Path("grid.tmp").read_text()


SRT = """1
00:00:00,500 --> 00:00:02,000
{\\an8}<i>Été,</i>
<font color="#fff">un!</font>

2
00:00:02,500 --> 00:00:04,000 X1:10 X2:20
- ANA: Deux [music]
- ŋa
3
0:00:04.5 --> 0:00:06.0
trois"""
VTT = """WEBVTT - talk

STYLE
::cue { color: red }

first cue
00:00.500 --> 00:02.000 align:start
<v.loud Ana Ba>&eacute;té&nbsp;<00:01.000><c.x>un</c></v>

NOTE checked by
nobody

second
00:02.500 --> 00:04.000
&gt;&gt; <ruby>deux<rt>dö</rt></ruby> ŋa

00:00:04.500 --> 00:00:06.000
trois
"""
FORMS = {
    "talk.eaf": lambda: eaf({'"tx"': SPOKEN, '"default"': []}),
    "talk.TextGrid": grid,
    "TALK.textgrid": lambda: grid(form="short_textgrid").rstrip(),
    "talk.fr.srt": lambda: SRT,
    "talk.wav.vtt": lambda: VTT,
    "talk.vtt": lambda: VTT.replace("\n", " \n"),
    "talk_labels.txt": lambda: "".join(f"{s:f}\t{e:f}\t{w}\n\\\t90.0\t400.0\n".replace(".", ",") for s, e, w in SPOKEN),
    "all.csv": lambda: "wav_filename;transcript;start;end\n" + "".join(f"talk.wav;{w};{s};{e}\n" for s, e, w in SPOKEN),
    "manifest.json": lambda: "".join(
        json.dumps({"audio_filepath": "/mnt/gone/talk.wav", "offset": s, "duration": e - s, "text": w}) + "\n"
        for s, e, w in SPOKEN
    ),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_each_format_gives_the_same_segments_however_it_was_saved(run, name, encoding, line_end):
    record("in/talk.wav")
    write(f"in/{name}", FORMS[name]().replace("\n", line_end), encoding)
    write(f"in/._{name}", b"\0\5\x16\7")
    assert "Left out no clip" in run()
    assert said() == SPOKEN
    assert Path("out/dev.csv").read_text().startswith("wav_filename,wav_filesize,transcript,start,end,speaker\n")
    assert not list(Path("out").rglob("*.wav"))


def test_several_tiers_are_listed_and_a_pattern_chooses(run):
    record("in/talk.wav")
    translation = dependent("Tok Pisin", "tx@ana", [("r1", "a1", "", "wanpela")])
    write("in/talk.eaf", eaf({'"tx@ana"': SPOKEN[:2], '"tx@b" PARTICIPANT="Bako"': SPOKEN[2:]}, more=translation))
    for flags in ([], ["--tier", "xt*"], ["--tier", "*"]):
        asked = run(*flags, code=2)
        assert all(words in asked for words in ("tx@ana", "été un", "Tok Pisin", "wanpela", "--tier"))
    assert not Path("out").exists()
    run("--tier", "TX@*")
    assert (said(), [row.speaker for row in rows()]) == (SPOKEN, ["ana", "ana", "Bako"])


@pytest.mark.parametrize(
    "others",
    [
        {"talk.eaf": eaf({'"tx"': [(1, 2, "")], '"free_translation"': SPOKEN})},
        {"talk.eaf": eaf({'"tx"': [(1, 2, "")]}, more=dependent("B", "tx", [("r", "a1", "", "one")]))},
        {"talk.eaf": eaf({'"tx"': SPOKEN}), "talk.srt": SRT},
        {"talk.fr.srt": SRT, "talk.en.srt": SRT},
        {"talk.eaf": "<broken", "talk.en.srt": SRT},
        {"talk.translation.srt": SRT},
        {"talk.txt": "un", "talk.en.srt": SRT},
        {"talk.eaf": eaf({'"tx"': [], '"B"': SPOKEN}), "z.eaf": eaf({'"tx"': SPOKEN}, 'MEDIA_URL="z.wav"')},
        {"talk.txt": "un", "talk.en.txt": "one"},
        {"metadata.csv": "file_name,text,sentence\ntalk.wav,un,one"},
    ],
)
def test_what_may_be_a_translation_is_never_taken_unasked(run, others):
    record("in/talk.wav")
    for name, content in others.items():
        write(f"in/{name}", content)
    assert "--tier" in run(code=2)


def test_dependent_tiers_get_their_times_order_and_speaker_from_above(run):
    record("in/talk.wav")
    words = dependent("w", "ref", [("w2", "a1", "w1", "x"), ("w1", "a1", "", "y"), ("w3", "a2", "", "z")])
    spelt = dependent("orth", "w", [("o2", "w2", "", "un"), ("o1", "w1", "", "été"), ("o3", "w3", "", "deux")])
    link = 'MEDIA_URL="file:///x/talk.wav" TIME_ORIGIN="1500"'
    write("in/talk.eaf", eaf({'"ref" PARTICIPANT="Ana"': SPOKEN[:2]}, link, spelt + words))
    run("--tier", "orth")
    assert (said(), rows()[0].speaker) == ([(2.0, 3.5, "été un"), (4.0, 5.5, "deux")], "Ana")


def test_words_without_a_time_between_them_are_one_segment(run):
    record("in/talk.wav")
    content = eaf({'"tx"': [(1, 1.5, "un"), (1.5, 3, "deux")]}).replace('REF1="t2"', 'REF1="t1"')
    write("in/talk.eaf", content.replace(' TIME_VALUE="1500"', ""))
    run()
    assert said() == [(1, 3, "un deux")]


@pytest.mark.parametrize(
    ("link", "there"),
    [
        ('MEDIA_URL="file:///D:/a/b.wav" RELATIVE_MEDIA_URL="../media/b.wav"', "media/b.wav"),
        ('MEDIA_URL="file:///Users/x/d%C3%A9j%C3%A0%20vu.wav"', "in/de\u0301ja\u0300 vu.wav"),
        ('MEDIA_URL="C:\\field\\day2\\ZOOM.WAV"', "in/audio/day2/zoom.flac"),
        ('MEDIA_URL="file://server/share/old%20name.wav"', "in/story.wav"),
    ],
)
def test_media_is_found_although_its_path_is_from_another_computer(run, link, there):
    record(there)
    record("in/audio/day1/zoom.flac")
    write("in/story.eaf", eaf({'"tx"': SPOKEN}, link))
    run()
    assert {os.path.abspath(row.path) for row in rows()} == {os.path.abspath(there)}


def test_a_recording_is_not_guessed(run):
    for name in ("in/a/1.wav", "in/b/2.wav", "in/a/talk.wav", "in/b/talk.wav"):
        record(name)
    write("in/talk.eaf", eaf({'"tx"': SPOKEN}))
    write("in/a/2.txt", "of another speaker")
    write("in/a/talk_two.srt", SRT)
    write("in/b/list.json", '{"audio_filepath": "2.wav", "offset": NaN, "duration": 2, "text": "where"}')
    write("in/list.jsonl", '{"audio_filepath": "b/1.wav", "text": "gone"}')
    told = run(code=2)
    assert all(words in told for words in ("could be", "a/2.txt", "missing", "offset is not"))


def test_recordings_may_lie_elsewhere(run):
    record("disk/2024/talk.wav")
    write("in/talk.TextGrid", grid())
    assert "--audio_dir" in run(code=2)
    run("--audio_dir", "disk")
    assert said() == SPOKEN


def test_an_excerpt_that_kept_its_times_is_shifted(run):
    record("in/talk.wav")
    write("in/talk.TextGrid", grid([(s + 2, e + 2, w) for s, e, w in SPOKEN], start=2, end=10))
    run()
    assert said() == SPOKEN


def test_overlapping_empty_and_long_segments_are_counted(run):
    record("in/talk.wav", 45)
    ana = [(0, 2, "alone"), (3, 5, "spoken over"), (6, 7, ""), (8, 40, "long"), (41, 41, "none"), (44, 50, "beyond")]
    write(
        "in/talk.eaf", eaf({'"A" PARTICIPANT="Ana"': ana, '"B" PARTICIPANT="Bo"': [(1.9, 2.8, "hm"), (4, 5.5, "too")]})
    )
    told = run("--tier", "A,B")
    assert [row.transcript for row in rows()] == ["alone", "hm"]
    for line in ("2  overlapping", "1  empty", "1  too long", "1  it has no length", "1  it lies beyond"):
        assert line in told
    run("--tier", "A")
    assert [row.transcript for row in rows()] == ["alone"]
    run("--tier", "A", "--keep_overlaps", "--max_duration_s", "40")
    assert [row.transcript for row in rows()] == ["alone", "spoken over", "long"]


def test_a_damaged_subtitle_spoils_no_other_and_a_voice_is_a_speaker(run):
    record("in/talk.wav")
    write("in/talk.vtt", VTT.replace("00:04.000", "00:0x"))
    assert "talk.vtt, line 14" in run()
    assert (said(), rows()[0].speaker) == ([SPOKEN[0], SPOKEN[2]], "Ana Ba")


def test_the_names_that_a_meeting_puts_before_each_subtitle_are_speakers(run):
    record("in/talk.wav")
    names = ["Ana Ba (she/her)", "iPhone", "iPhone", "Ana Ba (she/her)"]
    cues = (f"{n}\n00:00:0{n}.000 --> 00:00:0{n}.900\n{name}: un deux\n\n" for n, name in enumerate(names, 1))
    write("in/talk.transcript.vtt", "WEBVTT\n\n" + "".join(cues))
    run()
    assert [(row.speaker, row.transcript) for row in rows()] == [(name, "un deux") for name in names]


def manifest(*records):
    for number in range(len(records)):
        record(f"in/{number}.wav", 2 + number)
    lines = (json.dumps({"audio_filepath": f"{number}.wav", **cells}) for number, cells in enumerate(records))
    write("in/manifest.json", "\n".join(lines))


def test_a_row_without_its_text_is_counted_and_a_numbered_speaker_has_one_name(run):
    manifest({}, *({"text": "un", "speaker": each} for each in (12, 12.0, "12.0", float("nan"))))
    assert "1  empty: it has no text" in run()
    assert [row.speaker for row in rows()] == ["12", "12", "12", ""]


def test_a_manifest_of_translations_is_not_taken_unasked(run):
    manifest({"text": "good morning", "source_lang": "sw", "target_lang": "en"})
    assert "not clear which tier" in run(code=2)


def test_a_long_recording_with_a_text_is_sent_to_align_and_then_imported_once(run):
    record("in/talk.wav", 31)
    write("in/talk.txt", "In 1984 it was cold. " * 20)
    assert "align finds them" in run(code=2)
    draft("csv", "in/aligned/talk.csv", is_draft=False)
    assert "also has a timed one" in run() and said() == SPOKEN


def test_kaldi_is_read_and_no_command_is_run(run):
    record("in/wav/a.wav")
    write("in/data/all/wav.scp", "a wav/a.wav\nb touch ran |\n")
    write("in/data/all/segments", "u1 a 0.5 2\nu2\ta 2.5 -1\nu3 b 0 1\n")
    write("in/data/all/text", "u1 Un deux\nu2 trois\nu3 quatre\nu4 cinq\n")
    write("in/data/all/utt2spk", "u1 ana\nu2 u2\n")
    told = run("in/data/all")
    assert (said(), [row.speaker for row in rows()]) == ([(0.5, 2, "un deux"), (2.5, None, "trois")], ["ana", ""])
    assert "never run" in told and "no line for u4" in told and not list(Path().rglob("ran"))


def test_a_folder_of_real_clips_with_texts_is_ready_to_train_on(run, cli):
    clips = read_csv(str(DATA / "en" / "train.csv"))[:10]
    for clip in clips:
        write(f"in/{Path(clip.path).stem}.txt", f"{clip.transcript.capitalize()}.\r\n")
        shutil.copy(clip.path, "in")
    write("in/README.txt", "about")
    shutil.copy(DATA / "en" / "audio" / "dev-000.opus", "in")
    assert "1  a recording with no transcript" in run()
    assert [row.transcript for row in rows()] == [clip.transcript for clip in clips]
    flags = [f"--{name}_files=out/{name}.csv" for name in SETS]
    assert cli("check_data", *flags, "--alphabet_config_path", "out/alphabet.txt").code == 0


@pytest.mark.parametrize(("test_speaker", "kept"), [("c", True), ("a", False)])
def test_published_sets_are_kept_if_they_keep_speakers_apart(run, test_speaker, kept):
    for part, speakers in {"train": "ab", "validation": "d", "test": test_speaker}.items():
        lines = [f'{who}{part}.wav,"Un, {part}",one,{who}\n' for who in speakers]
        write(f"in/{part}/metadata.csv", "file_name,transcription,translation,speaker_id\n" + "".join(lines))
        for who in speakers:
            record(f"in/{part}/{who}{part}.wav", 1)
    assert ("Keeping the sets" in run()) == kept
    train, dev, test = (read_csv(f"out/{name}.csv") for name in SETS)
    assert not {row.speaker for row in train} & {row.speaker for row in dev + test}
    assert not kept or [row.transcript for row in dev + test] == ["un validation", "un test"]


def test_parquet_audio_is_written_as_it_is_and_bombs_are_refused(run):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    audio = {"bytes": CLIP.read_bytes(), "path": "../../escape.opus"}
    write("in/cut.parquet", b"PAR1")
    parquet.write_table(arrow.table({"audio": [audio], "sentence": ["Un"], "gender": ["f"]}), "in/good.parquet")
    zeros = arrow.table({"audio": [{"bytes": bytes(60_000_000)}], "text": ["a"]})
    parquet.write_table(zeros, "in/packed.parquet", compression="zstd", use_dictionary=False, write_statistics=False)
    repeated = arrow.DictionaryArray.from_arrays(np.zeros(9000, np.int32), ["a" * 1_000_000])
    parquet.write_table(arrow.table({"text": repeated}), "in/repeated.parquet", store_schema=False)
    parquet.write_table(arrow.table({"text": arrow.nulls(1_000_000, arrow.string())}), "in/rows.parquet")
    told = run()
    assert all(f"{name}.parquet would unpack" in told for name in ("packed", "repeated", "rows"))
    assert "cut.parquet is damaged" in told
    (row,) = rows()
    assert (Path(row.path).read_bytes(), row.transcript) == (CLIP.read_bytes(), "un")
    assert list(Path().glob("**/*.og*")) == [Path(row.path)]


def test_parquet_without_pyarrow_names_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    write("in/a.parquet", b"PAR1")
    assert "pip install pyarrow" in run(code=2)


def test_broken_files_are_named_and_the_rest_is_imported(run):
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    whole, short = eaf({'"tx"': SPOKEN}), grid(form="short_textgrid")
    rolling = "".join(f"00:0{n}.000 --> 00:0{n + 1}.000\n{'a' * n}\n{'a' * (n + 1)}\n\n" for n in range(1, 6))
    broken = {
        "laughs.eaf": f'<!DOCTYPE a [<!ENTITY e0 "ha">{laughs}]><ANNOTATION_DOCUMENT>&e12;</ANNOTATION_DOCUMENT>',
        "half.eaf": whole[:500],
        "circle.eaf": eaf({'"a" PARENT_REF="b"': SPOKEN, '"b" PARENT_REF="a"': []}),
        "cut.TextGrid": short[: short.index("deux")],
        "binary.TextGrid": b"ooBinaryFile\x08TextGrid",
        "zipped.srt": gzip.compress(b"a" * 20_000_000),
        "legacy.srt": SRT.replace("ŋ", "").encode("cp1252"),
        "rolling.vtt": f"WEBVTT\n\n{rolling}",
        "metadata.csv": 'file_name,text\na.wav,"never closed\nb.wav,two',
    }
    for name, content in {**broken, "talk.eaf": whole}.items():
        write(f"in/{name}", content)
    record("in/talk.wav")
    told = run()
    assert [name for name in broken if f"Not imported: {Path('in', name).absolute()}" not in told] == []
    assert said() == SPOKEN


@settings(IN_ONE_FOLDER, max_examples=100)
@given(st.sampled_from(["talk.eaf", "talk.TextGrid", "TALK.textgrid", "talk.fr.srt", "talk.wav.vtt"]), st.data())
def test_a_file_with_a_stretch_replaced_is_read_or_refused(name, data):
    content = FORMS[name]()
    start = data.draw(st.integers(0, len(content)))
    changed = (
        content[:start] + data.draw(st.text('"<>-.:9\n', max_size=3)) + content[start + data.draw(st.integers(0, 40)) :]
    )
    reader = {".eaf": read_elan, ".textgrid": read_textgrid}.get(Path(name.lower()).suffix, read_subtitles)
    try:
        document = reader(write(name, changed), Recordings([], []))
    except UserError as error:
        assert name in str(error)
    else:
        assert all(len(tier.utterances) <= 7 for tier in document.tiers)


def test_published_corpora_go_to_their_importers(run):
    record("in/dev-clean/1/2/1-2-0.flac", 1)
    write("in/dev-clean/1/2/1-2.trans.txt", "1-2-0 ONE\n")
    assert "librivox-dev-clean.csv" in run()
    for name in "abc":
        write(f"cv/fr/clips/{name}.mp3", CLIP.read_bytes())
    write("cv/fr/validated.tsv", "client_id\tpath\tsentence\n" + "".join(f"{n}\t{n}.mp3\t{n}\n" for n in "abc"))
    assert "import_cv2" in run("cv") and len(rows()) == 3


@needs_shared
def test_files_that_elan_and_praat_wrote(run):
    assert "words-symsub" in run(str(SHARED / "annotations" / "elan"), code=2)
    run(str(SHARED / "annotations" / "praat"), "--tier", "word")
    assert " ".join(row.transcript for row in rows()) == "bobby ripped the ledger mary rolled the barrel"


def segments(spans=SPOKEN):
    def words(start, text):
        return [Word(word, start + n / 2, start + n / 2 + 0.3, 0.9 - n * 0.8) for n, word in enumerate(text.split())]

    return [formats.Segment(text, start, end, words(start, text), 0.7) for start, end, text in spans]


def draft(form, name, is_draft=True):
    if form in formats.EXTENSIONS:
        return write(name, formats.annotation_text(form, segments(), "in/talk.wav", name, 8, draft=is_draft))
    mark = "," if form == "srt" else "."
    cues = [f"00:00:0{s:.3f} --> 00:00:0{e:.3f}\n".replace(".", mark) + f"{w}\n\n" for s, e, w in SPOKEN]
    content = "WEBVTT\n\n" * (form == "vtt") + "".join(cues)
    return write(name, formats.as_draft(content, form, [(s, w) for s, _, w in SPOKEN], "in/talk.wav"))


@pytest.mark.parametrize("form", ["eaf", "textgrid", "csv", "srt", "vtt"])
def test_only_the_corrected_utterances_of_a_draft_are_imported(run, form):
    record("in/talk.wav")
    original, copy = draft(form, f"drafts/talk.{form}"), f"in/talk.{form}"
    if form == "eaf":  # each is opened and saved by another program
        Elan.Eaf(str(original)).to_file(copy)
    elif form == "textgrid":
        praat.openTextgrid(str(original), False).save(copy, "short_textgrid", True)
    else:
        shutil.copy(original, copy)
    if form != "srt":  # as on another computer
        shutil.rmtree(".cache")
    assert "3  a model's draft" in run(code=2)
    write(copy, Path(copy).read_text().replace("deux ŋa", "deux ŋá").replace("trois", "Trois."), "utf-16")
    assert "1 corrected" in run()
    assert said() == [(2.5, 4.0, "deux ŋá")]
    run("--checked", copy)
    assert [row.transcript for row in rows()] == ["été un", "deux ŋá", "trois"]


def test_deleting_its_mark_accepts_an_utterance_and_joining_two_does_not(run):
    record("in/talk.wav")
    opened = praat.openTextgrid(str(draft("textgrid", "in/talk.TextGrid")), False)
    opened.getTier("utterances").insertEntry((0.5, 4.0, "été un deux ŋa"), "replace", "silence")
    opened.getTier("unchecked").deleteEntry(opened.getTier("unchecked").entries[2])
    opened.save("in/talk.TextGrid", "long_textgrid", True)
    run()
    assert said() == SPOKEN[2:]
    assert "matches no tier" in run("--tier", "words", code=2)


def test_a_copied_text_draft_is_known_but_an_older_text_of_the_same_words_is_a_persons(run):
    record("in/talk.wav")
    os.utime(write("in/talk.txt", "un deux\n"), (1e9, 1e9))
    content = formats.draft_text(Transcript("un deux", (), 8), "text", "in/talk.wav", Path("talk.txt"))
    run()
    write("in/talk.txt", content)
    assert "a model's draft" in run(code=2)


def test_a_draft_csv_is_refused_as_training_data(cli):
    record("in/talk.wav")
    result = cli("check_data", "--train_files", draft("csv", "talk.csv"))
    assert result.code == 2 and "a model's draft, with 3 rows" in result.err


@pytest.mark.parametrize("form", formats.EXTENSIONS)
def test_aligned_text_is_no_draft(run, form):
    record("in/talk.wav")
    draft(form, f"in/aligned/talk.{form}", is_draft=False)
    run()
    assert said() == SPOKEN


def test_the_elan_file_links_its_media_and_has_words_and_doubts():
    record("in/talk.wav")
    opened = Elan.Eaf(str(draft("eaf", "drafts/talk.eaf")))
    (link,) = opened.media_descriptors
    assert (link["MEDIA_URL"], link["RELATIVE_MEDIA_URL"]) == (
        Path("in/talk.wav").absolute().as_uri(),
        "../in/talk.wav",
    )
    assert [each[2] for each in opened.get_annotation_data_for_tier("words")] == ["été", "un", "deux", "ŋa", "trois"]
    assert opened.get_annotation_data_for_tier("doubtful words") == [(1000, 1300, "un"), (3000, 3300, "ŋa")]


@settings(IN_ONE_FOLDER, max_examples=40)
@given(
    st.lists(st.tuples(st.floats(0, 5), st.floats(0, 5), st.text('a "<&\0', min_size=1).map("a{}".format)), max_size=5)
)
def test_any_times_and_text_make_tiers_that_the_editors_accept(spans):
    write("a.TextGrid", formats.annotation_text("textgrid", segments(spans), "a.wav", None, 5, draft=True))
    write("a.eaf", formats.annotation_text("eaf", segments(spans), "a.wav", None, 5, draft=True))
    tiers, opened = praat.openTextgrid("a.TextGrid", False, "error"), Elan.Eaf("a.eaf")  # the first refuses overlaps
    utterances = opened.get_annotation_data_for_tier("utterances")
    assert [each.label for each in tiers.getTier("utterances").entries] == [each[2] for each in utterances]
    assert len(utterances) == len(spans)
    for start, end, _ in opened.get_annotation_data_for_tier("words"):
        assert any(first <= start < end <= last for first, last, _ in utterances)


@settings(IN_ONE_FOLDER, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(["", *"abcde"])), min_size=4, max_size=40), st.data())
def test_no_clip_changes_its_set_as_a_corpus_grows(clips, data):
    paths = [str(write(f"{number}.wav", b"")) for number in range(8)]
    corpus = [Utterance(paths[file], "a", who, "", "", 1, n, n + 1) for n, (file, who) in enumerate(clips)]
    first = lasting_split.split(corpus[: data.draw(st.integers(3, len(corpus)))], {}, False)
    write(lasting_split.SPLIT_FILE, first.record)
    second = lasting_split.split(corpus, lasting_split.read_record(Path()), False)
    assert first.sets["train"] and sum(map(len, second.sets.values())) == len(corpus)
    assert all(set(first.sets[name]) <= set(second.sets[name]) for name in SETS)


@pytest.mark.parametrize("speaker", [' PARTICIPANT="{}"', ""])
def test_importing_again_after_corrections_keeps_the_sets_and_keeps_them_apart(run, speaker):
    def add(names, spans):
        for name in names:
            record(f"in/{name}.wav", 7)
            write(f"in/{name}.eaf", eaf({'"tx"' + speaker.format(name[0]): spans}, f'MEDIA_URL="{name}.wav"'))

    def groups():
        return [{row.speaker or Path(row.path).name for row in read_csv(f"out/{name}.csv")} for name in SETS]

    add(["a1", "a2", "b1", "c1"], SPOKEN[:2])
    run()
    before = groups()
    add(["a1", "a2", "b1", "b2", "c1", "c2", *"defghijk"], [(s + 0.1, e, f"{w} a") for s, e, w in SPOKEN])
    Path("in").rename("moved")
    run("moved")
    after = groups()
    assert all(old and old <= new for old, new in zip(before, after, strict=True))
    assert sum(map(len, after)) == len(set.union(*after)) and len(rows()) == 42
    assert "name every PATH" in run("moved/a1.eaf")
