import os
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.data import text
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.manifests.listing import read_listings
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.errors import UserError

CLEAN = "wav_filename,wav_filesize,transcript\nclips/a.wav,1,мой дом\nclips/b.wav,2,007\nclips/c.wav,3,null\n"
ROWS = [("a.wav", "мой дом"), ("b.wav", "007"), ("c.wav", "null")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ("My corpus,,\n\n" + CLEAN.replace("\nclips/b", "\n,,\n\nclips/b")).encode(),
        CLEAN.replace(",", " , ").replace("transcript", "Transcript").encode(),
        CLEAN.replace("/", "\\").encode(),
        CLEAN.replace("мой дом", '"\ufeffмой\u00a0\nдом"').encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
        CLEAN.replace("007", "\x1b[32m007\x1b[0m\0").encode(),
        ",transcript,wav_filename\n0,мой дом,clips/a.wav\n1,007,clips/b.wav\n2,null,clips/c.wav".encode(),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace(",", "\t").encode("utf-32"),
        CLEAN.replace("wav_filename", "WAV Filename").replace("\n", ",\n").encode(),
        CLEAN.replace("clips/b", "\u202aclips/b").replace("мой", "мо\u200bй").encode(),
        CLEAN.replace("clips/c", "\ufeffwav_filename,wav_filesize,transcript\nclips/c").encode(),
    ],
    ids=range(18),
)
def test_csv_as_people_save_it(tmp_path, content):
    (tmp_path / "clips").mkdir()
    for name, _ in ROWS:
        (tmp_path / "clips" / name).touch()
    (tmp_path / "set.csv").write_bytes(content)
    found = [(sample.path, sample.transcript) for sample in read_csv(str(tmp_path / "set.csv"))]
    assert found == [(str(tmp_path / "clips" / name), transcript) for name, transcript in ROWS]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"filename,text\na.wav,hi\n", "wav_filename and transcript, but it starts with 'filename,text'"),
        (CLEAN.encode("cp1251"), "line 2: this is not UTF-8"),
        (CLEAN.replace("007", "well, no").encode(), "line 3: 4 cells under a header of 3"),
        (CLEAN.replace("007", '"open').encode(), 'line 3: a " is never closed'),
        (b'transcript,wav_filename\n"open,a.wav\nshut,b.wav\n', 'line 2: a " is never closed'),
        (b'wav_filename,transcript\na,"open\nset.csv,shut"\n', 'line 2: a " is never closed'),
        (b"wav_filename,transcript,age\na.wav,well, no,\nb.wav,yes,\n", "line 2: 4 cells under a header of 3"),
        (CLEAN.encode() + b"wav_filename,transcript\nd.wav,hi\n", "line 5: a second header .* another order"),
        (CLEAN.replace("007", "#NAME?").encode(), "line 3: a spreadsheet took the transcript for a formula"),
        (CLEAN.replace("007", "#ИМЯ?").encode(), "line 3: a spreadsheet took"),
        (CLEAN.replace("007", "Err:509").encode(), "line 3: a spreadsheet took"),
        (CLEAN.replace("мой ", "мой\n").encode(), "line 3: 'дом' names no audio file. If a line break"),
        (CLEAN.replace("мой дом", "мой\nдом,,").encode(), "line 3: 'дом,,' names no audio file"),
        (b"transcript,wav_filename\nmy\nhouse,a.wav\n", "line 2: 'my' names no audio file"),
        (CLEAN.encode("utf-16")[:-1], "cut short or damaged after line 3"),
        (b"PK\x03\x04\x14\x00", "a workbook.*CSV UTF-8"),
        (b"RIFF\x24\x0a\0\0WAVEfmt ", "but audio. List clips in a CSV"),
    ],
    ids=range(17),
)
def test_ambiguous_csv_names_the_line_and_cause(tmp_path, content, advice):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(UserError, match=advice):
        read_csv(str(tmp_path / "set.csv"))


def test_transcript_is_never_written_as_a_formula(tmp_path):
    write_csv(tmp_path / "set.csv", [(tmp_path / "a.wav", "=1+1")])
    assert ",=" not in (tmp_path / "set.csv").read_text()
    assert read_csv(str(tmp_path / "set.csv"))[0].transcript == "=1+1"


@given(st.lists(st.text().map(text.clean), max_size=5))
def test_written_transcripts_are_read_back(tmp_path_factory, transcripts):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    write_csv(path, [(path.parent / "a.wav", transcript) for transcript in transcripts])
    assert [sample.transcript for sample in read_csv(str(path))] == transcripts


@given(st.binary(max_size=60) | st.text(',;"\r\n\0a.\\ ', max_size=40).map(str.encode))
def test_any_bytes_give_rows_or_a_user_error(tmp_path_factory, tail):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_bytes(CLEAN.encode() + tail)
    try:
        assert len(read_csv(str(path))) >= 3
    except UserError as error:
        assert "line" in str(error)


@pytest.mark.parametrize(
    "words", ["nan", "NA", "None", "TRUE", "#yes!", "1e5", "0.50", "-", "שלום עולם", "हिन्दी", "你好世界"]
)
def test_a_transcript_is_text_whatever_it_looks_like(tmp_path, words):
    (tmp_path / "set.csv").write_text(f"wav_filename,transcript,age\na.wav,{words},,\nb.wav,b,,\n", encoding="utf-8")
    assert [sample.transcript for sample in read_csv(str(tmp_path / "set.csv"))] == [words, "b"]


def test_a_file_name_is_found_in_the_other_unicode_form(tmp_path):
    (tmp_path / "n\u0303.wav").touch()
    (tmp_path / "set.csv").write_text("wav_filename,transcript\nñ.wav,a\n", encoding="utf-8")
    assert os.path.isfile(read_csv(str(tmp_path / "set.csv"))[0].path)


def test_a_pipe_loses_no_row():
    reader, writer = os.pipe()
    os.write(writer, CLEAN.encode())
    os.close(writer)
    assert [sample.transcript for sample in read_manifest(f"/dev/fd/{reader}")] == [words for _, words in ROWS]
    os.close(reader)


def test_a_delimiter_that_spills_into_a_column_which_other_rows_omit_is_pointed_out(cli, tmp_path):
    (tmp_path / "set.csv").write_text("wav_filename,transcript,notes\na.wav,yes\nb.wav,no\nc.wav,well, no\n")
    assert "line 4 has 3 cells, and most rows have 2" in cli("check_data", "--train_files", tmp_path / "set.csv").err


@pytest.mark.parametrize(
    ("words", "code_page"),
    [
        ("voilà l'été à côté", "cp1252"),
        ("съешь этих булок", "cp1251"),
        ("съешь этих булок", "cp1252"),
        ("її рідні мрії", "cp1251"),
        ("zażółć gęślą jaźń", "cp1250"),
        ("„größer“ hieß", "mac_roman"),
    ],
)
def test_text_that_was_opened_in_a_code_page_and_saved_again_is_refused(tmp_path, words, code_page):
    def read(transcript):
        write_csv(tmp_path / "set.csv", [(tmp_path / "a.wav", transcript)])
        return read_listings(DataOptions(train_files=(str(tmp_path / "set.csv"),)))

    assert read(words)[0].samples[0].transcript == words
    with pytest.raises(UserError, match="line 2: the transcripts are garbled"):
        read(words.encode().decode(code_page, "ignore"))
