"""The audit's table, and its page, on which the worst clips can be heard."""

import base64
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from deepspeech_tf.console import count
from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.manifests.csv import csv_line
from deepspeech_tf.data.manifests.sample import Sample, seconds_text
from deepspeech_tf.tools.audit.suspects import Suspect
from deepspeech_tf.tools.report.differences import marked
from deepspeech_tf.tools.report.markup import Markup, card, note, section, tag
from deepspeech_tf.tools.report.style import STYLE

_COLUMNS = "rank score reason detail transcript heard wav_filename start end speaker manifest line"
_RATE, _BITS_A_SECOND = 16000, 32000
_MOST_AUDIO_BYTES = 20_000_000  # on a page: about an hour
# The policy makes a browser refuse every script and every request, whatever the page holds.
_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; media-src data:">"""
)
_OWN_STYLE = """
.suspect { display: flex; flex-wrap: wrap; gap: 6px 16px; align-items: center; justify-content: space-between; }
.texts { display: grid; grid-template-columns: 60px 1fr; gap: 6px 12px; align-items: baseline; margin: 8px 0 0; }
.texts dd { margin: 0; font-size: 18px; }
audio { height: 36px; max-width: 100%; }
"""


def table(suspects: Sequence[Suspect], as_written: Sequence[Sample], path: Path) -> str:
    """A CSV that is itself a corpus, with the transcripts from before the text rules, and paths as seen from `path`."""
    transcripts = {sample.place: sample.transcript for sample in as_written}
    folder = Path(os.path.abspath(path)).parent
    lines = ["\ufeff", csv_line(_COLUMNS.split())]  # without the byte-order mark, Excel misreads all but ASCII
    for rank, (sample, reason, detail, score, heard) in enumerate(suspects, 1):
        audio = Path(os.path.abspath(sample.path))
        name = f"./{audio.relative_to(folder).as_posix()}" if audio.is_relative_to(folder) else audio.as_posix()
        times = ["" if time is None else seconds_text(time) for time in (sample.start, sample.end)]
        verdict = [str(rank), "" if score is None else f"{score:.1f}", reason, detail]
        clip = [name if sample.path else "", *times, sample.speaker, sample.manifest, str(sample.line)]
        lines.append(csv_line([*verdict, transcripts[sample.place], heard, *clip]))
    return "".join(lines)


def _mp3(sample: Sample) -> bytes:
    """Every browser plays MP3, which needs no container. Empty if the clip cannot be read."""
    try:
        samples = sample.read(_RATE).samples
    except AudioError:
        return b""
    encoder = av.AudioCodecContext.create("libmp3lame", "w")
    encoder.sample_rate, encoder.layout, encoder.format, encoder.bit_rate = _RATE, "mono", "fltp", _BITS_A_SECOND
    frame = av.AudioFrame.from_ndarray(np.clip(samples, -1, 1)[None], "fltp", "mono")
    frame.sample_rate = _RATE
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def _card(rank: int, suspect: Suspect, audio: bytes) -> Markup:
    sample, judged = suspect.sample, suspect.score is not None
    written, heard = marked(sample.transcript, suspect.heard) if judged else (sample.transcript, None)
    title = f"{rank}. {(suspect.reason or 'no clear fault').capitalize()}"
    source = f"data:audio/mpeg;base64,{base64.b64encode(audio).decode()}"
    player = tag("audio", src=source, controls="", preload="metadata", aria_label=f"Clip {rank}") if audio else None
    texts = [("Written", written), ("Heard", heard)] if judged else [("Written", written)]
    # Only the files' own names, since the page may be passed on.
    place = sample.place.replace(sample.manifest, os.path.basename(sample.manifest), 1)
    facts = [suspect.detail, judged and f"score {suspect.score:.0f}", os.path.basename(sample.name), place]
    return card(
        tag("div", tag("h3", title), player, class_="suspect"),
        tag(
            "dl",
            ((tag("dt", name, class_="note"), tag("dd", text, dir="auto")) for name, text in texts),
            class_="texts",
        ),
        note(Markup(" · ".join(tag("bdi", fact, dir="ltr") for fact in [*facts, sample.speaker] if fact))),
    )


def _cards(suspects: Sequence[Suspect], first_rank: int) -> Iterator[Markup]:
    room = _MOST_AUDIO_BYTES
    for rank, suspect in enumerate(suspects, first_rank):
        if room <= 0:
            yield note("No more audio fits on this page. The CSV lists the rest.")
            return
        audio = _mp3(suspect.sample)
        room -= len(audio)
        yield _card(rank, suspect, audio)


def page(unusable: Sequence[Suspect], judged: Sequence[Suspect], most: int, warning: str) -> str:
    """With the first `most` of each list, ranked as in the table."""
    title = "Transcripts to check"
    advice = (
        f"The CSV lists all {count(len(unusable) + len(judged), 'clip')}. The model makes errors too, so trust your "
        "ears, and stop once the transcripts keep turning out right."
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), note(advice)),
        tag("p", warning, class_="attention") if warning else None,
        section("The most doubtful", _cards(judged[:most], len(unusable) + 1)),
        section(f"Not usable for training: {count(len(unusable), 'clip')}", _cards(unusable[:most], 1)),
    )
    head = tag("head", _META, tag("title", title), tag("style", Markup(STYLE + _OWN_STYLE)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
