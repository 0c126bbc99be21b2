import contextlib
import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.data.alphabet import ENGLISH, read_alphabet
from deepspeech_tf.data.importers import screening
from deepspeech_tf.data.importers.tsv import read_table
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.errors import UserError
from helpers import SHARED, needs_shared

SAMPLES = SHARED / "corpora" / "samples"
SETS = ("train", "dev", "test")
COLUMNS = ["client_id", "path", "sentence", "up_votes", "down_votes", "age", "locale"]
WORDS = ["Один", "Два", "Три", "Четыре", "Пять", "Шесть", "Семь", "Восемь", "Девять", "Ёлка"]


def write_audio(path, seconds=1.0, form="MP3"):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.3 * np.sin(np.arange(round(seconds * 16000)) / 9), 16000, format=form)


def write_table(folder, name, rows, locale="ru"):
    """Rows are (speaker, clip, sentence). Each clip that is not there yet gets a second of audio."""
    for _, clip, _ in rows:
        if not (path := folder / "clips" / f"{clip}.mp3").exists():
            write_audio(path)
    lines = [COLUMNS, *([who, f"{clip}.mp3", what, "2", "0", "", locale] for who, clip, what in rows)]
    (folder / f"{name}.tsv").write_text("".join("\t".join(line) + "\n" for line in lines), encoding="utf-8")


def voices(sentences):
    return [(f"speaker{index}", f"clip{index}", sentence) for index, sentence in enumerate(sentences)]


def clips_in(path):
    return {Path(each.path).stem: each.transcript for each in read_manifest(str(path))}


def speakers_in(path):
    return [row["speaker"] for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines())]


def all_clips(folder):
    return {clip: words for name in SETS for clip, words in clips_in(folder / f"{name}.csv").items()}


def test_validated_alone_becomes_three_sets_and_their_alphabet(cli, tmp_path):
    write_table(tmp_path, "validated", voices(f"«{word}», да-да!" for word in WORDS))
    result = cli("import_cv2", tmp_path)
    assert result.code == 0, result.err
    assert [len(clips_in(tmp_path / "clips" / f"{name}.csv")) for name in SETS] == [8, 1, 1]
    transcripts = all_clips(tmp_path / "clips")
    assert transcripts["clip9"] == "ёлка да да"
    assert set(read_alphabet(tmp_path / "clips/alphabet.txt").labels) == set("".join(transcripts.values()))
    assert '"ё" (U+0451) in 1 clip' in result.out
    assert not list(tmp_path.rglob("*.wav"))


def test_each_clip_left_out_is_reported_with_its_reason(cli, tmp_path):
    clips = tmp_path / "clips"
    bad = {
        "digits": ("В 1990 году", "digits or symbols"),
        "mumbled": ("да [unclear]", "unintelligible"),
        "wordless": ("...", "no words"),
        "mojibake": ("д\ufffdм", "wrong encoding"),
        "missing": ("нет", "is missing"),
        "empty": ("пусто", "is empty"),
        "page": ("сайт", "web page"),
        "long": ("долго", "too long"),
        "doubled": ("ссор", "4 frames, and it needs 5"),
        "clip0": ("снова", "listed twice"),
    }
    write_audio(clips / "long.mp3", 21)
    for name in ("doubled", "fits"):
        write_audio(clips / f"{name}.mp3", 0.1, "WAV")
    rows = [*voices(WORDS), ("x", "fits", "спор"), *(("x", name, words) for name, (words, _) in bad.items())]
    write_table(tmp_path, "validated", rows)
    (clips / "missing.mp3").unlink()
    (clips / "empty.mp3").write_bytes(b"")
    (clips / "page.mp3").write_text("<html></html>")

    result = cli("import_cv2", tmp_path)
    assert "Left out 10 clips" in result.out
    assert set(all_clips(clips)) == {"fits", *(f"clip{index}" for index in range(10))}
    lines = (clips / "left_out.txt").read_text(encoding="utf-8").splitlines()
    for number, (name, (_, reason)) in enumerate(bad.items(), 13):
        assert any(f"line {number}," in line and f"{name}.mp3" in line and reason in line for line in lines)
        assert reason in result.out


def test_a_release_keeps_its_own_sets_unless_told_to_resplit(cli, tmp_path):
    rows = voices(WORDS)
    for name, part in {"train": rows[:2], "dev": rows[2:4], "test": rows[4:6]}.items():
        write_table(tmp_path, name, part)
    write_table(tmp_path, "validated", [*rows, ("speaker2", "voice", "иное"), ("new", "words", "пять!")])
    clips = tmp_path / "clips"
    assert cli("import_cv2", tmp_path).code == 0
    assert clips_in(clips / "test.csv") == {"clip4": "пять", "clip5": "шесть"}
    assert set(clips_in(clips / "train-all.csv")) == {f"clip{index}" for index in (0, 1, 6, 7, 8, 9)}
    assert "ё" in read_alphabet(clips / "alphabet.txt").labels

    result = cli("import_cv2", tmp_path, "--resplit")
    assert len(clips_in(clips / "train.csv")) > 6
    assert "train-all.csv is from an earlier import" in result.err


def test_empty_published_sets_are_replaced_by_a_split(cli, tmp_path):
    for name, rows in {"validated": voices(WORDS), "train": voices(WORDS), "dev": [], "test": []}.items():
        write_table(tmp_path, name, rows)
    assert "Missing or empty: dev.tsv, test.tsv" in cli("import_cv2", tmp_path).err
    assert len(all_clips(tmp_path / "clips")) == 10


def test_too_few_speakers_are_explained_with_a_way_out(cli, tmp_path):
    write_table(tmp_path, "validated", [("me", clip, words) for _, clip, words in voices(WORDS)])
    result = cli("import_cv2", tmp_path)
    assert result.code == 2
    assert "1 speaker and 10 sentences" in result.err
    assert "--share_speakers" in result.err
    assert not list(tmp_path.rglob("*.csv"))
    assert cli("import_cv2", tmp_path, "--share_speakers", "--holdout_clips", 2).code == 0
    assert [len(clips_in(tmp_path / "clips" / f"{name}.csv")) for name in SETS] == [6, 2, 2]


def test_clips_lost_to_the_split_are_counted(cli, tmp_path):
    write_table(tmp_path, "validated", [(who, who + what, what) for who in "abc" for what in "xyz"])
    result = cli("import_cv2", tmp_path)
    assert "costs 67% of the clips" in result.err
    assert "6  its speaker and its sentence belong to different sets" in result.out
    assert sorted(all_clips(tmp_path / "clips").values()) == ["x", "y", "z"]


def test_deepspeech_flags_work_or_say_why_not(cli, tmp_path):
    write_table(tmp_path, "validated", voices(["Café", "Año", "Uno", "Straße"]), "es")
    audio = (tmp_path / "clips").rename(tmp_path / "audio")
    alphabet = audio / "alphabet.txt"
    alphabet.write_text(mine := "# mine\n" + "\n".join("uonñfeca"), encoding="utf-8")
    code = tmp_path / "rules.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    flags = [
        "--audio_dir",
        audio,
        "--filter_alphabet",
        alphabet,
        "--normalize",
        "--space_after_every_character",
    ]
    result = cli("import_cv2", *flags, tmp_path, "--validate_label_locale", code)
    assert sorted(all_clips(audio).values()) == ["año", "cafe", "uno"]
    assert alphabet.read_text(encoding="utf-8") == mine
    assert result.err.count("has no effect") == 2
    assert not (tmp_path / "ran").exists()


def test_the_language_and_the_user_decide_what_is_a_letter(cli, tmp_path):
    write_table(tmp_path, "validated", voices(["Ira", "Ara7", "rı 7", "qa"]), "tr")
    out = tmp_path / "out"
    cli("import_cv2", tmp_path, "--keep_characters", 7, "--min_character_clips", 2, "--output_dir", out)
    assert all_clips(out) == {"clip0": "ıra", "clip1": "ara7", "clip2": "rı 7"}


@pytest.mark.parametrize(
    ("locale", "sentences", "transcripts", "note"),
    [
        ("nan-tw", ["落雨（lo̍h-hōo）", "真好。（Tsin hó | Tsin hô）"], ["落雨", "真好"], "Removed annotations"),
        ("ro", ["Ştiu puţin.", "Știu puțin!"], ["știu puțin"] * 2, '"ş" (U+015F) as "ș" (U+0219) 1 time'),
        ("ru", ["Мoре", "Море"], ["море"] * 2, '"o" (U+006F) as "о" (U+043E) 1 time'),
        ("ha", ["'Yar sarki.", "Ga ‘yar"], ["'yar sarki", "ga 'yar"], '"‘" (U+2018) as'),
        ("kab", ["Aɣrum ɣ", "Aγrum"], ["aɣrum ɣ", "aγrum"], '"γ" (U+03B3), 1 time, and "ɣ" (U+0263), 2 times'),
        ("moh", ["O:nen"], ["o nen"], "--keep_characters=:"),
    ],
)
def test_what_the_rules_changed_or_doubt_is_in_the_summary(cli, tmp_path, locale, sentences, transcripts, note):
    write_table(tmp_path, "train", voices(sentences), locale)
    assert note in cli("import_cv2", tmp_path).out
    assert [*clips_in(tmp_path / "clips/train.csv").values()] == transcripts


def write_chapter(folder, words="YES"):
    write_audio(folder / "train-x/19/7/19-7-0.flac", form="FLAC")
    (folder / "train-x/19/7/19-7.trans.txt").write_text(f"19-7-0 {words}\n", encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "written"), [("import_cv2", "train.csv"), ("import_librivox", "librivox-train-x.csv")]
)
def test_both_importers_keep_and_merge_characters(cli, tmp_path, command, written):
    write_table(tmp_path, "train", voices(["O:nen, !aγa."]), "und")
    write_chapter(tmp_path, "O:nen, !aγa.")
    cli(command, tmp_path, "--keep_characters", ":!", "--merge_characters", "γ=ɣ", "--output_dir", tmp_path / "out")
    assert [*clips_in(tmp_path / "out" / written).values()] == ["o:nen !aɣa"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("import_cv2", "train.csv"),
        ("import_cv2", "alphabet.txt"),
        ("import_librivox", "librivox-train-x.csv"),
        ("import_librivox", "alphabet.txt"),
    ],
)
def test_an_import_replaces_only_its_own_unchanged_files(cli, tmp_path, monkeypatch, command, name):
    write_table(tmp_path, "validated", voices(WORDS[:3]))
    write_chapter(tmp_path)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert cli(command, tmp_path, "--output_dir", ours).code == 0
    assert cli(command, tmp_path, "--output_dir", ours, "--merge_characters", "а=я,y=j").code == 0
    theirs.mkdir()
    monkeypatch.setattr(screening, "probe_clips", lambda *_: pytest.fail("the refusal must come before the work"))
    for folder in (ours, theirs):
        (folder / name).write_text("my own work")
        before = {path: path.read_bytes() for path in folder.iterdir()}
        result = cli(command, tmp_path, "--output_dir", folder)
        assert (result.code, name in result.err, "--output_dir" in result.err) == (2, True, True)
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_speakers_are_told_apart_but_not_by_their_client_id(cli, tmp_path):
    write_table(tmp_path, "train", [("anna", "a", "да"), ("anna", "b", "нет"), ("boris", "c", "он"), ("", "d", "мы")])
    cli("import_cv2", tmp_path)
    first, second, third, unknown = speakers_in(tmp_path / "clips/train.csv")
    assert first == second != third != unknown == ""
    assert "anna" not in first


def test_a_releases_own_train_set_loses_the_speakers_of_its_test_set(cli, tmp_path):
    write_table(tmp_path, "train", [("anna", "a", "да"), ("boris", "b", "нет")])
    write_table(tmp_path, "test", [("boris", "c", "он")])
    assert "dev or test has its speaker" in cli("import_cv2", tmp_path).out
    assert clips_in(tmp_path / "clips/train.csv") == {"a": "да"}
    cli("import_cv2", tmp_path, "--share_speakers")
    assert len(clips_in(tmp_path / "clips/train.csv")) == 2


def write_spontaneous(folder, rows):
    """Rows are (clip, transcription, votes, split). Each clip has a speaker of its own."""
    lines = ["client_id\taudio_file\tprompt\ttranscription\tvotes\tlanguage\tsplit\tquality_tags"]
    for clip, words, votes, split in rows:
        write_audio(folder / "audios" / f"{clip}.mp3", 25 if clip == "long" else 1, "WAV")
        lines.append(f"{clip}\t{clip}.mp3\tNe?\t{words}\t{votes}\tTurkish\t{split}\t")
    (folder / "ss-corpus-tr.tsv").write_text("\n".join(lines), encoding="utf-8")


def test_spontaneous_speech_keeps_its_sets_and_only_confirmed_speech(cli, tmp_path):
    good = [("long", "ILIK [noise] su.", 1, "train"), ("b", "Evet", 1, "dev"), ("c", "Yok", 1, "test")]
    bad = [("d", "Bu [unclear]", 1, "train"), ("e", "", 0, ""), ("f", "Belki", 0.0, ""), ("g", "Kaba", 1, "train")]
    write_spontaneous(folder := tmp_path / "sps-tr", [*good, ("h", "Var", 2, ""), *bad])
    (folder / "ss-reported-audios-tr.tsv").write_text("client_id\taudio_file\treason\nx\tg.mp3\tother\n")
    result = cli("import_cv2", tmp_path)
    sets = [clips_in(folder / "audios" / f"{name}.csv") for name in (*SETS, "train-all")]
    assert sets == [{"long": "ılık su"}, {"b": "evet"}, {"c": "yok"}, {"long": "ılık su", "h": "var"}]
    for reason in ("unintelligible", "not transcribed", "nobody has confirmed", "reported by a listener"):
        assert reason in result.out


def test_spontaneous_speech_without_sets_is_split(cli, tmp_path):
    write_spontaneous(tmp_path, [(word, word, 1, "") for word in ("bir", "iki", "on")])
    assert "Splitting ss-corpus-tr.tsv" in cli("import_cv2", tmp_path).err
    assert len(all_clips(tmp_path / "audios")) == 3


def test_the_first_releases_list_clips_without_extension(cli, tmp_path):
    write_table(tmp_path / "ru", "validated", voices(WORDS))
    table = tmp_path / "ru" / "validated.tsv"
    table.write_bytes(table.read_bytes().replace(b".mp3", b""))
    assert "the only language" in cli("import_cv2", tmp_path).err
    assert len(all_clips(tmp_path / "ru" / "clips")) == 10


@pytest.mark.parametrize(
    ("command", "target", "advice"),
    [
        ("import_cv2", "nowhere", "no such folder"),
        ("import_cv2", "dev-clean.tar.gz", "Unpack it first"),
        ("import_cv2", ".", "Name the folder of one language"),
        ("import_cv2", "de", "audio file is missing"),
        ("import_librivox", ".", "Unpack dev-clean.tar.gz"),
        ("import_librivox", "de", "Download the subsets"),
    ],
)
def test_the_wrong_folder_gets_advice(cli, tmp_path, command, target, advice):
    (tmp_path / "dev-clean.tar.gz").touch()
    for language in ("de", "ru"):
        write_table(tmp_path / language, "validated", voices(["a"]))
    (tmp_path / "de/clips/clip0.mp3").unlink()
    result = cli(command, tmp_path / target)
    assert result.code == 2
    assert advice in result.err


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    def read(content, encoding="utf-8"):
        path.write_bytes(content.encode(encoding))
        return list(read_table(path))

    path = tmp_path_factory.mktemp("tsv") / "validated.tsv"
    return read


@given(st.lists(st.from_regex('x([a "\t]{,6}|[a "\n\u2028]{,6})x', fullmatch=True), max_size=5))
def test_quoted_cells_come_back_as_written(table, sentences):
    content = io.StringIO()
    rows = [["me", "a.mp3", sentence, 2, 0, "", "en"] for sentence in sentences]
    csv.writer(content, delimiter="\t").writerows([COLUMNS, *rows])
    assert [row.sentence for row in table(content.getvalue())] == sentences


@given(st.lists(st.text('ab "', max_size=6), max_size=5))
def test_bare_quotes_never_swallow_a_row(table, sentences):
    lines = [f"{index}.mp3\tid\t{sentence}\t2" for index, sentence in enumerate(sentences)]
    rows = table("\n".join(["path\tsentence_id\tsentence\tup_votes", *lines]))
    assert [row.path for row in rows] == [f"{index}.mp3" for index in range(len(sentences))]
    assert [row.sentence.replace('"', "") for row in rows] == [each.strip().replace('"', "") for each in sentences]


@given(st.text('a"\t\n\0', max_size=40))
def test_any_rows_are_read_or_refused(table, rows):
    with contextlib.suppress(UserError):
        assert len(table("path\tsentence\tup_votes\n" + rows)) <= rows.count("\n") + 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_a_spreadsheet_reads_alike(table, encoding):
    rows = table("My clips\r\nPath\tSentence\tUp votes\tAge\r\na.mp3\tДа\t2\r\n\t\t\t\r\nb.mp3\tНе", encoding)
    assert [(row.line, row.sentence, bool(row.fault)) for row in rows] == [(3, "Да", False), (5, "", True)]


def test_librispeech_gives_a_csv_a_subset_and_the_english_alphabet(cli, tmp_path):
    for subset, speaker in (("train-clean-100", 19), ("dev-clean", 84)):
        chapter = tmp_path / "disk" / subset / str(speaker) / "7"
        for index in range(3):
            write_audio(chapter / f"{speaker}-7-{index}.flac", form="FLAC")
        lines = f"{speaker}-7-0 'TIS THE BOYS' DOG\r\n{speaker}-7-1 YES\r\n\r\n{speaker}-7-9 GONE\r\n"
        (chapter / f"{speaker}-7.trans.txt").write_text(lines)
        (tmp_path / "data/LibriSpeech").mkdir(parents=True, exist_ok=True)
        (tmp_path / "data/LibriSpeech" / subset).symlink_to(chapter.parents[1])
    result = cli("import_librivox", data := tmp_path / "data")
    assert clips_in(data / "librivox-dev-clean.csv") == {"84-7-0": "'tis the boys' dog", "84-7-1": "yes"}
    assert speakers_in(data / "librivox-dev-clean.csv") == ["84", "84"]
    assert read_alphabet(data / "alphabet.txt") == ENGLISH
    assert "2  no transcript names it" in result.out
    assert "2  audio file is missing" in result.out
    assert f"--train_files {data}/librivox-train-clean-100.csv" in result.out


@needs_shared
@pytest.mark.parametrize("language", ["en", "ru"])
def test_real_releases_import_whole_with_no_speaker_shared(cli, tmp_path, language):
    source = SAMPLES / "cv-corpus-6.1-2020-12-11" / language
    assert cli("import_cv2", source, "--output_dir", tmp_path).code == 0
    speakers = {Path(row.path).stem: row.client_id for row in read_table(source / "validated.tsv")}
    sets = [{speakers[clip] for clip in clips_in(tmp_path / f"{name}.csv")} for name in SETS]
    assert sum(map(len, sets)) == len(set(speakers.values()))
    assert len(all_clips(tmp_path)) == 50
    if language == "ru":
        assert all_clips(tmp_path) == clips_in(SAMPLES / "common_voice_ru.csv")
    else:
        assert read_alphabet(tmp_path / "alphabet.txt") == ENGLISH


@needs_shared
def test_a_real_table_with_bare_quotes_keeps_every_row():
    rows = list(read_table(SAMPLES / "common_voice_13_columns/en/validated.tsv"))
    assert [row.fault for row in rows] == [""] * 11
    assert rows[9].sentence == '"After Lately" debuted on E!'


@needs_shared
def test_an_imported_corpus_can_be_moved(cli, tmp_path):
    shutil.copytree(SAMPLES / "LibriSpeech", tmp_path / "here", copy_function=shutil.copyfile)
    (tmp_path / "here").chmod(0o755)
    assert cli("import_librivox", tmp_path / "here").code == 0
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert [Path(each.path).is_file() for each in read_manifest(str(moved / "librivox-train-clean-5.csv"))] == [
        True
    ] * 12
