"""An export's folder, which is a whole model that runs without TensorFlow.

export.json       format_version, settings (model and features), alphabet, base, text, bandwidth_hz, checkpoint
model.onnx        samples [1, samples] -> logits [1, frames, classes]. Past 2 GiB, its weights are in model.weights
trained_on.npz    the parts of `TrainingData` that tell nothing of the transcripts
model.scorer      if export.json says so
confidence.json   the run's own, if it has one
tokens.txt, README.md   for sherpa-onnx and for people. We never read them
"""

import dataclasses
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf import __version__, files
from deepspeech_tf.checkpoints import mapped_onnx
from deepspeech_tf.checkpoints.stored import Base, ModelSpec
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import build_section, options_by_name
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.errors import UserError

FORMAT_VERSION = 1
DESCRIPTION_FILE = "export.json"
MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.weights"
SCORER_FILE = "model.scorer"
TRAINED_ON_FILE = "trained_on.npz"
INPUT, OUTPUT = "samples", "logits"
FINGERPRINT_KEY = "checkpoint"  # in the ONNX file's metadata

_MARK = "deepspeech-tf"
_TRAINED_ON = ("latest", "earlier", "segments", "clip_shape")  # a dictionary would reverse the checksums of words
_FIX = "Copy the whole folder again, or export it again."


@dataclass(frozen=True)
class Export:
    folder: Path
    spec: ModelSpec
    fingerprint: str  # of the checkpoint, as the run's scorer and confidence.json name it
    text: TextOptions  # the rules that the training transcripts went through
    int8: bool
    has_scorer: bool

    @property
    def description(self) -> str:
        return f"{self.folder / MODEL_FILE} ({'8-bit' if self.int8 else 'float32'} export)"

    @property
    def scorer_path(self) -> Path | None:
        """The scorer to decode with by default. The export has made sure that it suits the model."""
        return self.folder / SCORER_FILE if self.has_scorer else None

    def session(self, threads: int = 0) -> Any:
        """The model in onnxruntime, for `logits`. 0 threads: one for each of the machine's cores."""
        path = self.folder / MODEL_FILE
        try:
            session = open_session(path, threads)
        except Exception as error:  # onnxruntime's errors share no class
            raise UserError(f"{path} is missing, cut short or damaged ({error}). {_FIX}") from None
        if session.get_modelmeta().custom_metadata_map.get(FINGERPRINT_KEY) != self.fingerprint:
            raise UserError(f"{path} is not the model that {DESCRIPTION_FILE} beside it describes. {_FIX}")
        return session


def open_session(model: Path | bytes, threads: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # an error is raised anyway
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between clips, its threads would only wait
    if isinstance(model, Path) and not model.with_name(WEIGHTS_FILE).exists():
        path = model.resolve()  # the runtime follows no link out of a folder
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        model = mapped_onnx.description(path)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def logits(session: Any, samples: np.ndarray) -> np.ndarray:
    """samples [samples] at the model's rate -> [frames, classes], blank last. There is always at least one frame."""
    return session.run(None, {INPUT: np.asarray(samples, np.float32)[None]})[0][0]


def holds_export(path: Path) -> bool:
    """Takes a folder, or the ONNX file in it."""
    description = (path.parent if path.name == MODEL_FILE else path) / DESCRIPTION_FILE
    if not description.is_file():
        return False
    with description.open("rb") as file:
        return _MARK.encode() in file.read(200).replace(b"\0", b"")  # an editor may have saved it as UTF-16


def description_files(export: Export) -> dict[str, bytes]:
    """The contents of the files that `read_export` reads, by name."""
    spec, base = export.spec, export.spec.base
    if base and not base.revision:  # a folder of the user's
        base = dataclasses.replace(base, name=Path(base.name).name)
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": f"{_MARK} {__version__}",
        "checkpoint": export.fingerprint,
        "int8": export.int8,
        "has_scorer": export.has_scorer,
        "settings": spec.settings,
        "alphabet": {"labels": spec.alphabet.labels, "bytes_mode": spec.alphabet.bytes_mode},
        "text": {name: vars(export.text)[name] for name in ("normalize_text", "keep_characters", "merge_characters")},
        "bandwidth_hz": spec.trained_on.bandwidth_hz,
        "base": base and vars(base),
    }
    arrays = io.BytesIO()
    np.savez(arrays, **{name: getattr(spec.trained_on, name) for name in _TRAINED_ON})
    text = json.dumps(description, ensure_ascii=False, indent=1) + "\n"
    return {TRAINED_ON_FILE: arrays.getvalue(), DESCRIPTION_FILE: text.encode(errors="replace")}


def read_export(path: Path) -> Export:
    """Takes what `holds_export` does."""
    folder = path.parent if path.name == MODEL_FILE else path
    try:
        found = json.loads(files.read_text(folder / DESCRIPTION_FILE))
        if found["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {found['format_version']}, and this deepspeech-tf reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        known = options_by_name([ModelOptions, FeatureOptions, TextOptions])
        values = {name: known[name].convert(value) for name, value in (found["settings"] | found["text"]).items()}
        with np.load(folder / TRAINED_ON_FILE) as arrays:
            trained_on = TrainingData(**arrays, bandwidth_hz=found["bandwidth_hz"])
        spec = ModelSpec(
            build_section(ModelOptions, values),
            build_section(FeatureOptions, values),
            Alphabet(tuple(found["alphabet"]["labels"]), found["alphabet"]["bytes_mode"], "the export's alphabet"),
            trained_on,
            Base(**found["base"]) if found["base"] else None,
        )
        text = build_section(TextOptions, values)
        return Export(folder, spec, found["checkpoint"], text, found["int8"], found["has_scorer"])
    except (EOFError, FileNotFoundError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"The export in {folder} is incomplete or damaged ({error}). {_FIX}") from None
