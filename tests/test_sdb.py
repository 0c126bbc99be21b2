import contextlib
import io
import json
import struct

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.data.manifests.sdb import RAW_OPUS
from deepspeech_tf.errors import UserError
from helpers import ORIGINAL, needs_shared

RATE = 16000


def sized(width, content):
    return len(content).to_bytes(width, "big") + content


def sdb(rows, kind="audio/wav", contents=("speech", "transcript")):
    schema = [{"content": name, "mime-type": kind if name == "speech" else "text/plain"} for name in contents]
    head = b"SAMPLEDB" + sized(8, json.dumps({"schema": schema}).encode())
    packed = [sized(4, b"".join(sized(4, cell) for cell in row)) for row in rows]
    offsets = [len(head) + 16 + sum(map(len, packed[:index])) for index in range(len(rows))]
    index = struct.pack(f">{len(rows) + 1}Q", len(rows), *offsets)
    return head + sized(8, index[:8] + b"".join(packed)) + sized(8, index)


def tone(hz, num_samples, **form):
    file = io.BytesIO()
    soundfile.write(file, 0.5 * np.sin(2 * np.pi * hz * np.arange(num_samples) / RATE), RATE, **form)
    return file.getvalue()


def raw_opus(hz, num_samples):
    """A tone in Mozilla's container: libsndfile's 20 ms packets, joined in threes (RFC 6716, 3.2.5)."""
    frames = []
    for page in tone(hz, num_samples + RATE, format="OGG", subtype="OPUS").split(b"OggS")[3:]:
        segments, body = page[23 : 23 + page[22]], io.BytesIO(page[23 + page[22] :])
        frames += [body.read(size) for size in segments]
    content = struct.pack(">IIBB", 2 * num_samples, RATE, 1, 2)
    for start in range(0, -(-num_samples // 960) * 3, 3):
        three = frames[start : start + 3]
        head = bytes([three[0][0] | 3, 0x83, len(three[0]) - 1, len(three[1]) - 1])
        content += sized(2, head + b"".join(frame[1:] for frame in three))
    return content


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


WAV_SDB = sdb([(tone(300, 800, format="WAV"), b"one"), (tone(500, 1600, format="WAV"), " два ".encode())])
OPUS_SDB = sdb([(raw_opus(440, 3000), b"one")], RAW_OPUS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def write_and_read(content, name="set.sdb"):
        (folder / name).write_bytes(content)
        return read_manifest(str(folder / name))

    folder = tmp_path_factory.mktemp("sdb")
    return write_and_read


def test_rows_are_read_whatever_the_file_is_called(read):
    first, second = read(WAV_SDB, "set.csv")
    assert (first.transcript, second.transcript) == ("one", "два")
    assert second.name == f"{second.path}:1"
    assert second.place.endswith("set.csv, sample 1")
    assert [pitch(each.read(RATE).samples) for each in (first, second)] == [300, 500]
    assert len(second.read(8000).samples) == 800


def test_the_schema_orders_the_cells(read):
    (sample,) = read(sdb([(b"one", tone(300, 800, format="WAV"))], contents=("transcript", "speech")))
    assert (sample.transcript, len(sample.read(RATE).samples)) == ("one", 800)


@pytest.mark.parametrize("num_samples", [500, 960, 9600, 9601, 40_000])
def test_raw_opus_decodes_to_its_stated_length(read, num_samples):
    (sample,) = read(sdb([(raw_opus(440, num_samples), b"a")], RAW_OPUS))
    samples = sample.read(RATE).samples
    assert len(samples) == num_samples
    assert pitch(samples) == pytest.approx(440, abs=RATE / num_samples)


def test_a_bad_clip_is_named_and_spoils_no_other(read):
    good = raw_opus(440, 3000)
    cut, empty, whole = read(sdb([(good[:-9], b"a"), (b"", b"b"), (good, b"c")], RAW_OPUS))
    with pytest.raises(AudioError, match=r"set\.sdb:0: its Opus packets end"):
        cut.read(RATE)
    with pytest.raises(AudioError, match=r"set\.sdb:1: .*empty"):
        empty.read(RATE)
    assert len(whole.read(RATE).samples) == 3000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WAV_SDB[:2000], "cut short in its samples"),
        (WAV_SDB[:-3], "cut short in its index"),
        (b"SAMPLEDB" + b"\xff" * 8, "cut short in its schema"),
        (sdb([])[:-32] + bytes(16), "did not finish"),
        (sdb([(b"x",)], contents=("speech",)), "without transcripts"),
        (sdb([(b"x", b"\xff")]), "transcript of sample 0 is not UTF-8"),
        (sdb([(b"x", b"a")], "application/vnd.mozilla.np"), "WAV or Opus"),
        (b"<html>", "not an SDB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)


@given(st.sampled_from([WAV_SDB, OPUS_SDB]), st.integers(8, 260), st.binary(min_size=1, max_size=4))
def test_damage_gives_a_message_or_bounded_audio(read, content, position, damage):
    with contextlib.suppress(UserError):
        for sample in read(content[:position] + damage + content[position + len(damage) :]):
            assert 0 < len(sample.read(RATE).samples) < 2 * RATE


@needs_shared
def test_files_written_by_deepspeech_hold_its_clips():
    originals = {each.transcript: each for each in read_manifest(str(ORIGINAL / "en.csv"))}
    wav, opus = (read_manifest(str(ORIGINAL / f"en_{kind}.sdb")) for kind in ("wav", "opus"))
    assert [each.transcript for each in opus] == ["good morning", "hello world", "open the door"]
    for exact, lossy in zip(wav, opus, strict=True):
        expected, decoded = originals[lossy.transcript].read(RATE).samples, lossy.read(RATE).samples
        np.testing.assert_array_equal(exact.read(RATE).samples, expected)
        assert len(decoded) == len(expected)
        delays = range(95, 115)  # the codec's 6.5 ms, which DeepSpeech leaves in
        assert max(np.corrcoef(decoded[delay:], expected[:-delay])[0, 1] for delay in delays) > 0.8


def test_noise_needs_no_transcripts(tmp_path):
    (tmp_path / "a.wav").write_bytes(tone(300, 800, format="WAV"))
    (tmp_path / "noise.sdb").write_bytes(sdb([(tone(300, 800, format="WAV"),)], contents=("speech",)))
    (tmp_path / "noise.csv").write_text("wav_filename;wav_filesize\na.wav;1\n")
    for name in ("noise.sdb", "noise.csv"):
        (sample,) = read_manifest(str(tmp_path / name), labelled=False)
        assert (sample.transcript, pitch(sample.read(RATE).samples)) == ("", 300)
