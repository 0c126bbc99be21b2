"""The model card: DeepSpeech's YAML keys, the description, and what a user of the model must know."""

import hashlib
import re
from pathlib import Path

import yaml

from deepspeech_tf import __version__
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.export import usage
from deepspeech_tf.export.plan import Targets

_SEAL = "<!-- Each export rewrites this card, until it is edited. {} -->\n"


def _sealed(body: str) -> str:
    return body + _SEAL.format(hashlib.sha256(body.encode(errors="replace")).hexdigest()[:16])


def is_untouched(path: Path) -> bool:
    """Whether this is a card that we wrote and nobody has edited."""
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    return text == _sealed(text[: text.rfind(_SEAL.split("{}")[0])])


def _code(text: str) -> str:
    """Inline code, fenced by more backticks than it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def card_text(spec: ModelSpec, options: ExportOptions) -> str:
    for_clients = usage.suits_old_clients(spec)
    keys = {
        "author": options.export_author_id,
        "model_name": options.export_model_name,
        "model_version": options.export_model_version,
        "contact_info": options.export_contact_info,
        "license": options.export_license or (spec.base.licence if spec.base else ""),
        "language": options.export_language,
        "runtime": "tflite" if options.export_tflite else "tensorflow",
        "min_ds_version": options.export_min_ds_version if for_clients else "",
        "max_ds_version": options.export_max_ds_version if for_clients else "",
        "acoustic_model_url": "",
        "scorer_url": "",
    }
    labels = " ".join("(space)" if label == " " else label for label in spec.alphabet.labels)
    features = spec.features
    facts = [
        f"Network: {spec.family.describe()}",
        f"Audio: {features.audio_sample_rate} Hz, mono, in windows of {features.feature_win_len} ms "
        f"every {features.feature_win_step} ms",
        f"Output: {'UTF-8 bytes' if spec.alphabet.bytes_mode else _code(labels)}",
    ]
    if spec.base:
        name = spec.base.describe() if spec.base.revision else Path(spec.base.name).name  # no path of the user's
        licence = spec.base.licence or "unknown"
        facts.append(f"Built on {_code(name)}, whose licence binds this model too: {_code(licence)}")
    how_to_run = []
    if not for_clients:
        stride, targets = spec.family.output_stride, Targets.of(options)
        facts.append(f"Features, computed inside the model: {spec.extractor.describe()}")
        facts.append(f"Stride: {stride}, so a row of logits every {spec.frame_step_ms} ms, blank last")
        path = targets.tflite if options.export_tflite else targets.saved_model
        how_to_run = [usage.old_clients_notice(spec), usage.example(path.name, options.export_tflite)]
    if options.export_tflite:
        facts.append(f"Weights of the .tflite: {'int8' if options.export_quantize else 'float32'}")
    facts.append(f"Exported by deepspeech-tf {__version__}")
    header = f"---\n{yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)}---"
    parts = [header, options.export_description, "\n".join(f"- {fact}" for fact in facts), *how_to_run]
    return _sealed("".join(f"{part}\n\n" for part in parts if part))
