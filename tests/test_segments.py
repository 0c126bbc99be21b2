"""The columns start, end and speaker, from the CSV to the samples."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from corpora import TINY, demo_rows, events
from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.data.audio import decoding
from deepspeech_tf.data.audio.reading import AudioError, read_audio
from deepspeech_tf.data.augment.waveform import Sounds
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.errors import UserError
from recordings import KINDS, RATE, by_ffmpeg, by_libsndfile, recording, samples_of, warble


def segment(path, start=None, end=None, words="a", speaker=""):
    return Sample(str(path), words, "", 0, start=start, end=end, speaker=speaker)


def assert_slices_of_the_whole(path, rate, times):
    whole = read_audio(path, rate).samples
    for start, end in times:
        samples, expected = segment(path, start, end).read(rate).samples, whole[round(start * rate) : round(end * rate)]
        assert len(samples) == len(expected)
        error = (samples - expected) / expected.std()  # Opus takes long to settle on a pure tone, and AAC adds noise
        assert error.std() < 0.1
        assert error[len(error) // 2 :].std() < 0.02  # a shift by one sample gives over 0.04


@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_lands_on_the_right_samples(tmp_path, kind):
    (tmp_path / "talk").write_bytes(recording(kind))
    starts = np.random.default_rng(0).uniform(0, 6, 8)
    assert_slices_of_the_whole(tmp_path / "talk", KINDS[kind][0], [(0, 1), *zip(starts, starts + 0.9, strict=True)])


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3 cbr", "mp3 vbr", "vorbis", "opus speech", "m4a", "aac"])
def test_segments_of_joined_files(tmp_path, kind):
    (tmp_path / "talk").write_bytes(2 * recording(kind))
    assert_slices_of_the_whole(tmp_path / "talk", KINDS[kind][0], [(6.5, 7.75), (12.125, 13)])


@pytest.mark.parametrize("form", [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus")])
def test_segments_after_a_change_of_rate(tmp_path, form):
    (tmp_path / "talk").write_bytes(by_ffmpeg(warble(2), *form) + by_ffmpeg(warble(4, 48000), *form, 48000, "stereo"))
    assert_slices_of_the_whole(tmp_path / "talk", RATE, [(0.75, 1.5), (4.25, 5.5)])


@pytest.mark.parametrize("kind", ["mp3 bare", "aac", "ts video", "opus speech", "flac"])
def test_what_comes_before_a_segment_is_not_decoded(tmp_path, monkeypatch, kind):
    (tmp_path / "talk").write_bytes(recording(kind) * (1 if kind in ("opus speech", "flac") else 40))
    decoded, decode = [], decoding.Recording.decode
    monkeypatch.setattr(decoding.Recording, "decode", lambda *given: decoded.extend(frames := decode(*given)) or frames)
    start = 6 if kind in ("opus speech", "flac") else 250
    assert len(segment(tmp_path / "talk", start, start + 0.5).read(RATE).samples) == RATE // 2
    assert sum(frame.samples / frame.sample_rate for frame in decoded) < 3


@pytest.mark.parametrize("kind", ["m4a", "webm from a browser", "mp3 vbr"])
def test_the_order_of_reading_changes_no_sample(tmp_path, kind):
    (tmp_path / "talk").write_bytes(recording(kind))
    segments = [segment(tmp_path / "talk", start / 2, start / 2 + 1) for start in range(12)]
    with ThreadPoolExecutor(4) as pool:
        backwards = list(pool.map(lambda each: each.read(RATE).content_id, segments[::-1]))
    assert [each.read(RATE).content_id for each in segments] == backwards[::-1]


def test_a_segment_is_the_clip_that_was_cut_from_it_and_follows_a_changed_file(tmp_path):
    for sound in (warble(3, 44100), warble(4, 44100)[::-1]):
        (tmp_path / "talk.wav").write_bytes(by_libsndfile(sound, rate=44100))
        cut, clip = (
            read_audio(by_libsndfile(sound[44100:], rate=44100), RATE),
            segment(tmp_path / "talk.wav", 1).read(RATE),
        )
        assert clip.content_id == cut.content_id
        np.testing.assert_array_equal(clip.samples, cut.samples)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3 cbr", "opus speech"])
def test_only_the_lost_segments_of_a_cut_file_are_refused(tmp_path, kind):
    (tmp_path / "talk").write_bytes(recording(kind)[: len(recording(kind)) * 2 // 3])
    assert len(segment(tmp_path / "talk", 1, 2).read(RATE).samples) == RATE
    for times in (3, 6), (6, 6.5), (3, None):
        with pytest.raises(AudioError, match="cut short"):
            segment(tmp_path / "talk", *times).read(RATE)


def test_an_end_may_be_rounded_up_but_not_be_in_milliseconds(tmp_path):
    (tmp_path / "talk").write_bytes(recording("wav"))
    assert len(segment(tmp_path / "talk", 6, 7.05).read(RATE).samples) == RATE
    for times in (6, 7.5), (500, 900), (500, 2500):
        with pytest.raises(AudioError, match="give start and end in seconds"):
            segment(tmp_path / "talk", *times).read(RATE)


def rows_of(tmp_path, content):
    (tmp_path / "set.csv").write_text(content, encoding="utf-8")
    return [(each.start, each.end, each.speaker) for each in read_csv(str(tmp_path / "set.csv"))]


@pytest.mark.parametrize(
    "content",
    [
        "wav_filename,transcript,start,end,speaker\na.wav,a,1.5,1275.25,007\nb.wav,b,,,\n",
        "Speaker;START;End;wav_filename;transcript\n007;1,5;1.275,25;a.wav;a\n;;;b.wav;b\n",
        'wav_filename,transcript,start,end,speaker_id\na.wav,a,"1,5","1,275.25", 007 \nb.wav,b\n',
        "wav_filename\ttranscript\tstart\tend\tclient_id\na.wav\ta\t0:01.5\t00:21:15,250\t007\nb.wav\tb\tNA\tNA\t\n",
        "wav_filename;transcript;start;end;speaker\na.wav;a;1.5E+00;1\u00a0275,25;007\nb.wav;b;;;\n",
    ],
    ids=range(5),
)
def test_times_as_spreadsheets_save_them(tmp_path, content):
    assert rows_of(tmp_path, content) == [(1.5, 1275.25, "007"), (None, None, "")]


@pytest.mark.parametrize(
    ("columns", "cells", "advice"),
    [
        ("start,end", "-1,2", "line 2: '-1' is not a time"),
        ("start,end", "1,inf", "line 2: 'inf' is not a time"),
        ("start,end", "01.Mai,2", "line 2: '01.Mai' is not a time"),
        ("start,end", "5,2.5", "line 2: its end, 2.5, is not after its start, 5"),
        ("start,end", "1,5,2,5", "line 2: 6 cells under a header of 4. Put a transcript or a time"),
        ("start,duration", "1,2", "line 1: a segment needs both"),
        ("start,end,End", "1,2,3", "line 1: two columns are named end"),
        ("start,end", "1,2\nwav_filename,transcript,end,start", "line 3: a second header"),
        ("start_ms,end_ms", "0,900\na.wav,b,900,2000", "line 3: .* the column start_ms is not read"),
    ],
)
def test_bad_times_are_refused_with_their_line(tmp_path, columns, cells, advice):
    with pytest.raises(UserError, match=advice):
        rows_of(tmp_path, f"wav_filename,transcript,{columns}\na.wav,a,{cells}\n")


def test_rows_with_one_time_run_to_the_files_edge_and_are_counted(cli, tmp_path):
    (tmp_path / "a.wav").write_bytes(recording("wav"))
    (tmp_path / "set.csv").write_text("wav_filename,transcript,start,end\na.wav,a,,2\na.wav,b,4,\n")
    result = cli("check_data", "--train_files", tmp_path / "set.csv")
    assert "2 clips of 2.0 to 3.0 s" in result.out
    assert "2 rows with only one of start and end, first on line 2" in result.err


@pytest.mark.parametrize("name", ["two\nlines.wav", "two\rlines.wav", "=cmd.wav", "~", " a.wav", 'say "a", b.wav'])
def test_any_name_and_speaker_are_read_back_and_are_no_formula(tmp_path, name):
    (tmp_path / name).write_bytes(recording("wav"))
    write_csv(tmp_path / "set.csv", [segment(tmp_path / name, 1e-5, 2, "-a", "@ana")])
    cells = [cell for row in csv.reader(io.StringIO((tmp_path / "set.csv").read_bytes().decode(), "")) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "-", "@"))]
    (back,) = read_csv(str(tmp_path / "set.csv"))
    assert (back.start, back.end, back.transcript, back.speaker) == (1e-5, 2, "-a", "@ana")
    assert len(back.read(RATE).samples) == 2 * RATE


def test_noise_may_be_segments(tmp_path):
    (tmp_path / "talk.wav").write_bytes(by_libsndfile(np.repeat([0.5, 0.25, -0.5], RATE)))
    (tmp_path / "noise.csv").write_text("wav_filename,start,end\ntalk.wav,1,2\n")
    track = Sounds(str(tmp_path / "noise.csv"), RATE).track(3 * RATE, np.random.default_rng(0))
    np.testing.assert_allclose(track, 0.25, atol=1e-3)


@pytest.mark.slow
def test_training_on_segments_equals_training_on_the_clips(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sounds = [samples_of(path) for path, _ in demo_rows(5)]
    ends = np.cumsum([0, *map(len, sounds)]) / RATE
    (tmp_path / "talk.flac").write_bytes(by_libsndfile(np.concatenate(sounds), "FLAC"))
    clips, segments = [], []
    for number, (sound, (_, words)) in enumerate(zip(sounds, demo_rows(5), strict=True)):
        (tmp_path / f"{number}.flac").write_bytes(by_libsndfile(sound, "FLAC"))
        clips.append(segment(f"{number}.flac", words=words))
        segments.append(segment("talk.flac", ends[number], ends[number + 1], words))
    for name, rows in ("clips", clips), ("segments", [*segments, segment("talk.flac", 90, 91)]):
        write_csv(f"{name}.csv", rows)
        flags = ("--epochs", 2, "--feature_cache", "cache", "--max_skipped_share", 0.2, "--checkpoint_dir", name)
        assert cli("train", "--train_files", f"{name}.csv", *TINY, *flags).code == 0
    losses = [[epoch["train_loss"] for epoch in events(tmp_path / name)] for name in ("clips", "segments")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert "talk.flac#t=90,91" in (tmp_path / "segments" / "skipped_clips.csv").read_text()


def auto_split(tmp_path, rows):
    write_csv(tmp_path / "all.csv", rows)
    options = with_auto_split(DataOptions(auto_input_dataset=str(tmp_path / "all.csv")))
    sets = [read_csv(path) for path in options.train_files + options.dev_files + options.test_files]
    assert sorted((each.name, each.speaker) for part in sets for each in part) == sorted(
        (each.name, each.speaker) for each in rows
    )
    assert with_auto_split(DataOptions(auto_input_dataset=str(tmp_path / "all.csv"))) == options
    return sets


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([5] * 20, [80, 10, 10]), ([70, 10, 20], [70, 10, 20]), ([88, 3, 3, 3, 3], [88, 9, 3]), ([80, 20], [80, 10, 10])],
)
def test_a_split_keeps_speakers_apart_and_keeps_the_columns(tmp_path, sizes, expected):
    speakers = [f"s{who}" for who, size in enumerate(sizes) for _ in range(size)]
    rows = [segment(tmp_path / "talk.wav", at, at + 1, speaker=who) for at, who in enumerate(speakers)]
    sets = auto_split(tmp_path, rows)
    train, dev, test = ({each.speaker for each in part} for part in sets)
    assert (train & (dev | test), len(dev & test)) == (set(), len(sizes) == 2)
    assert [*map(len, sets)] == expected


def test_without_speakers_a_split_keeps_recordings_apart(tmp_path):
    sets = auto_split(tmp_path, [segment(tmp_path / f"{at % 5}.wav", at, at + 1) for at in range(50)])
    assert [len({each.path for each in part}) for part in sets] == [3, 1, 1]


def test_one_recording_is_split_into_stretches(tmp_path):
    sets = auto_split(tmp_path, [segment(tmp_path / "a.wav", at, at + 1) for at in range(20, 0, -1)])
    assert [sorted(each.start for each in part) for part in sets] == [[*range(1, 17)], [17, 18], [19, 20]]


def test_stored_splits_that_share_speakers_are_used_with_a_warning(cli, tmp_path):
    rows = [segment(path, words=words, speaker="abc"[at % 3]) for at, (path, words) in enumerate(demo_rows(5))]
    write_csv(tmp_path / "all.csv", rows)
    for name, part in ("train", rows[:3]), ("dev", rows[3:4]), ("test", rows[4:]):
        write_csv(tmp_path / f"{name}.csv", [(each.path, each.transcript) for each in part])
    result = cli("check_data", "--auto_input_dataset", tmp_path / "all.csv")
    assert (result.code, "Dev and test share 2 speakers with train" in result.err) == (0, True)
