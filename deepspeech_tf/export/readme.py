"""README.md, as Hugging Face reads a model card. It names no folder, clip or speaker of the user's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from deepspeech_tf import __version__, intervals
from deepspeech_tf.checkpoints import exported
from deepspeech_tf.checkpoints.stored import Base
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.console import count, duration
from deepspeech_tf.export import card
from deepspeech_tf.export.origin import Origin
from deepspeech_tf.inference import scoring

_USAGE = """\
With [sherpa-onnx](https://github.com/k2-fsa/sherpa-onnx), which also runs on Android, on iOS and in browsers, and
decodes greedily:

```python
import sherpa_onnx, soundfile  # pip install sherpa-onnx soundfile

recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc("model.onnx", "tokens.txt")
samples, rate = soundfile.read("clip.wav", dtype="float32", always_2d=True)
stream = recognizer.create_stream()
stream.accept_waveform(rate, samples.mean(axis=1))
recognizer.decode_stream(stream)
print(stream.result.text)
```"""


def readme_text(
    export: exported.Export,
    origin: Origin,
    options: ExportOptions,
    dev: scoring.Evaluation | None,
    score_notes: Sequence[str],
    limits: Sequence[str],
) -> str:
    """`dev` is the exported file's own result."""
    rows = [row for test in origin.tests for row in _test_row(test)]
    if dev:
        rows.append(_dev_row(dev, [clip.speaker for clip in origin.dev]))
    table = ["| Set | Clips | Of | Decoding | WER | CER |", "|---|--:|---|---|---|---|"]
    table += [f"| {' | '.join(row)} |" for row in rows]
    notes = [f"{_file_name(test)}: {note}" for test in origin.tests for note in _caveats(test)]
    if dev:
        notes.append("The dev set may have served to choose the model, so expect more errors on new speech.")
    keys = yaml.safe_dump(_front_matter(export.spec.base, options), sort_keys=False, allow_unicode=True)
    parts = [
        f"---\n{keys}---",
        f"# Speech recogniser {card.code(options.export_model_name)}",
        options.export_description,
        _listed(list(_facts(export, origin, options))),
        "## Scores",
        "In percent, with 95% intervals where the set is large enough." if rows else "None was recorded.",
        "\n".join(table) if rows else "",
        _listed([*notes, *score_notes]),
        "## Use",
        "On recordings of any length, with word times:\n\n    deepspeech-tf transcribe --checkpoint_dir . talk.mp3",
        _USAGE,
        _listed(limits),
    ]
    return card.sealed("".join(f"{part}\n\n" for part in parts if part))


def _listed(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _front_matter(base: Base | None, options: ExportOptions) -> dict[str, Any]:
    """The hub takes only a language's bare code as `language`, and licences in lower case."""
    tag = options.export_language or (base.language if base else "")
    code = re.match(r"[a-z]{2,3}(?=$|[-_])", tag.lower())
    keys = {
        "language": code and [code[0]],
        "language_bcp47": [tag] if tag and (not code or code[0] != tag.lower()) else None,
        "license": card.licence(base, options.export_license).lower() or "unknown",
        "base_model": base.name.removeprefix("hf://") if base and base.revision else None,
        "pipeline_tag": "automatic-speech-recognition",
        "tags": ["onnx", "sherpa-onnx", "deepspeech-tf"],
    }
    return {name: value for name, value in keys.items() if value}


def _facts(export: exported.Export, origin: Origin, options: ExportOptions) -> Iterator[str]:
    spec, start = export.spec, origin.start
    typed = {"Language": options.export_language, "Version": options.export_model_version}
    if options.export_author_id != ExportOptions().export_author_id:
        typed["Author"] = options.export_author_id
    typed["Contact"] = options.export_contact_info
    yield from (f"{title}: {card.code(text)}" for title, text in typed.items() if text)
    yield f"Network: {spec.family.describe()}, with {'8-bit' if export.int8 else 'float32'} weights"
    yield from card.base_facts(spec.base)
    if "train_clips" in start:
        data = f"Data: {duration(start['train_audio_seconds'])} of speech, in {count(start['train_clips'], 'clip')}"
        drafts = start.get("model_labelled_clips")
        yield f"{data}, of which {drafts:,} are model-labelled" if drafts else data
    yield f"Input: `{exported.INPUT}` [1, samples], mono at {spec.features.audio_sample_rate:,} Hz, from -1 to 1"
    yield f"Output: `{exported.OUTPUT}` [1, frames, {spec.alphabet.num_classes}], one every {spec.frame_step_ms} ms"
    yield f"Labels, before the blank: {card.labels(spec.alphabet)}"
    if export.has_scorer:
        yield f"`{exported.SCORER_FILE}` is a language model, and holds words and phrases of its text"
    yield f"Exported by deepspeech-tf {__version__}"


def _file_name(test: Mapping[str, Any]) -> str:
    return card.code(Path(str(test.get("file"))).name)


def _caveats(test: Mapping[str, Any]) -> Iterator[str]:
    return scoring.caveats({"clips": 0, "trained_on": 0, "left_out": 0, "has_words": True, **test})


def _rate(value: float, interval: Sequence[float] | None) -> str:
    return f"{100 * value:.1f}" + (f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else "")


def _test_row(test: Mapping[str, Any]) -> Iterator[list[str]]:
    """None for an entry without rates. The decoder's own description may hold a path."""
    if test.get("wer") is None or test.get("cer") is None:
        return
    rates, decoder = (test.get("details") or {}).get("rates", {}), str(test.get("decoder"))
    search = "beam search" if "no scorer" in decoder else "with a scorer"
    about = [_file_name(test).replace("|", "\\|"), f"{test.get('clips', 0):,}", "the checkpoint"]
    cells = [_rate(test[key], rates.get(key, {}).get("interval")) for key in ("wer", "cer")]
    yield [*about, "greedy" if decoder.startswith("greedy") else search, *cells]


def _dev_row(dev: scoring.Evaluation, speakers: Sequence[str]) -> list[str]:
    groups = intervals.grouped(speakers).of_clip
    words = intervals.interval([c.word_distance for c in dev.clips], [c.word_length for c in dev.clips], groups)
    letters = intervals.interval([c.char_distance for c in dev.clips], [c.char_length for c in dev.clips], groups)
    wer = _rate(dev.wer, words) if dev.has_words else ""
    return ["dev", f"{len(dev.clips):,}", "this file", "greedy", wer, _rate(dev.cer, letters)]
