"""The model card of the .tflite and the SavedModel, with DeepSpeech's YAML keys, and what README.md shares with it."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from deepspeech_tf import __version__
from deepspeech_tf.checkpoints.stored import Base, ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.export import usage
from deepspeech_tf.export.plan import Targets

_SEAL = "<!-- Each export rewrites this card, until it is edited. {} -->\n"


def sealed(body: str) -> str:
    return body + _SEAL.format(hashlib.sha256(body.encode(errors="replace")).hexdigest()[:16])


def is_untouched(path: Path) -> bool:
    """Whether this is a card that we wrote and nobody has edited."""
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    return text == sealed(text[: text.rfind(_SEAL.split("{}")[0])])


def was_ours(path: Path) -> bool:
    """Whether this began as a card of ours, edited or not."""
    return path.is_file() and _SEAL.split("{}")[0] in path.read_text("utf-8", errors="replace")


def code(text: str) -> str:
    """Inline code on one line, fenced by more backticks than it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def labels(alphabet: Alphabet) -> str:
    if alphabet.bytes_mode:
        return "UTF-8 bytes"
    return code(" ".join("(space)" if label == " " else label for label in alphabet.labels))


def licence(base: Base | None, typed: str) -> str:
    """An encoder's licence that restricts its use cannot be exchanged for another."""
    if base and base.licence and not (typed and base.allows_any_use):
        return base.licence
    return typed


def base_facts(base: Base | None) -> Iterator[str]:
    if base:
        name = base.describe() if base.revision else Path(base.name).name  # no path of the user's
        yield f"Built on {code(name)}, whose licence binds this model too: {code(base.licence or 'unknown')}"


def card_text(spec: ModelSpec, options: ExportOptions) -> str:
    for_clients = usage.suits_old_clients(spec)
    keys = {
        "author": options.export_author_id,
        "model_name": options.export_model_name,
        "model_version": options.export_model_version,
        "contact_info": options.export_contact_info,
        "license": licence(spec.base, options.export_license),
        "language": options.export_language,
        "runtime": "tflite" if options.export_tflite else "tensorflow",
        "min_ds_version": options.export_min_ds_version if for_clients else "",
        "max_ds_version": options.export_max_ds_version if for_clients else "",
        "acoustic_model_url": "",
        "scorer_url": "",
    }
    features = spec.features
    facts = [
        f"Network: {spec.family.describe()}",
        f"Audio: {features.audio_sample_rate} Hz, mono, in windows of {features.feature_win_len} ms "
        f"every {features.feature_win_step} ms",
        f"Output: {labels(spec.alphabet)}",
        *base_facts(spec.base),
    ]
    how_to_run = []
    if not for_clients:
        stride, targets = spec.family.output_stride, Targets.of(options)
        facts.append(f"Features, computed inside the model: {spec.extractor.describe()}")
        facts.append(f"Stride: {stride}, so a row of logits every {spec.frame_step_ms} ms, blank last")
        path = targets.tflite if options.export_tflite else targets.saved_model
        how_to_run = [usage.old_clients_notice(spec), usage.example(path.name, bool(options.export_tflite))]
    if options.export_tflite:
        facts.append(f"Weights of the .tflite: {'int8' if options.export_quantize else 'float32'}")
    facts.append(f"Exported by deepspeech-tf {__version__}")
    header = f"---\n{yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)}---"
    parts = [header, options.export_description, "\n".join(f"- {fact}" for fact in facts), *how_to_run]
    return sealed("".join(f"{part}\n\n" for part in parts if part))
