"""Where an export goes, and all that can be known to stop it before any training."""

import dataclasses
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.checkpoints import exported
from deepspeech_tf.checkpoints.original import contract
from deepspeech_tf.checkpoints.original.tf1_folder import prefixes_in
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import LARGE_ENCODER_WEIGHTS, ExportOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import ProtectedFile, UserError
from deepspeech_tf.export.usage import old_clients_notice, suits_old_clients

FORMAT_VERSION = 1
# Each export carries this mark, by which a later one tells it from another program's file.
MARK = b"deepspeech-tf export, format"
STAMP = b"%s %d" % (MARK, FORMAT_VERSION)
SAVED_MODEL_STAMP = Path("assets.extra", "written_by.txt")
README_FILE, TOKENS_FILE = "README.md", "tokens.txt"
# Beside model.onnx. The README may be the user's own, and confidence.json a run's, so they have rules of their own.
ONNX_FILES: tuple[str, ...] = (exported.MODEL_FILE, exported.WEIGHTS_FILE, exported.SCORER_FILE, TOKENS_FILE)
ONNX_FILES += (exported.TRAINED_ON_FILE, exported.DESCRIPTION_FILE)

_NAME_FLAGS = ("export_file_name", "export_author_id", "export_model_name", "export_model_version")
_CLIENT_FLAGS = ("n_steps", "export_beam_width", "export_min_ds_version", "export_max_ds_version")
_LONGEST_NAME_BYTES = 220  # file systems allow 255, and a file is written under a longer name first
_LARGEST_FLATBUFFER_BYTES = 2**31 - 2**24  # leaves room for the operators
_LONGEST_WINDOW_SAMPLES = 4096  # a whole-clip .tflite's Fourier basis grows with its square


@dataclass(frozen=True)
class Targets:
    """Where each part of an export goes, if it is asked for."""

    folder: Path
    tflite: Path
    saved_model: Path
    card: Path
    archive: Path
    staging: Path  # the models are written and checked here, then moved into place

    @classmethod
    def of(cls, options: ExportOptions) -> "Targets":
        folder, name = Path(options.export_dir), options.export_file_name.removesuffix(".tflite")
        card = f"{options.export_author_id}_{options.export_model_name}_{options.export_model_version}.md"
        return cls(
            folder=folder,
            tflite=folder / f"{name}.tflite",
            saved_model=folder / f"{name}_saved_model",
            card=folder / card,
            archive=Path(f"{folder.resolve() if folder.name in ('', '..') else folder}.zip"),
            staging=folder / f".{name}.export{files.PARTIAL_SUFFIX}",
        )


def is_our_export(path: Path) -> bool:
    """Whether deepspeech-tf wrote this .tflite, SavedModel or archive."""
    if path.is_dir():
        return (path / SAVED_MODEL_STAMP).is_file()
    if path.suffix != ".zip":
        with path.open("rb") as file:
            return MARK in file.read(1024)
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.startswith(MARK)
    except zipfile.BadZipFile:
        return False


def check_export(options: ExportOptions, spec: ModelSpec, scorer_path: str = "") -> None:
    """Raise `UserError` if this export cannot be written, and say what it will lack. Nothing is changed on disk."""
    if not options.export_dir:
        if options != ExportOptions():
            log.warning("The export flags have no effect without --export_dir.")
        return
    options = check_possible(options, spec, scorer_path)
    if not suits_old_clients(spec):
        if options.export_tflite or options.export_savedmodel:
            log.info("%s", old_clients_notice(spec))
        for flag in _CLIENT_FLAGS:
            if getattr(options, flag) != getattr(ExportOptions(), flag):
                log.warning("--%s has no effect, since it is for those clients.", flag)
        if scorer_path and options.export_zip:
            log.warning("The scorer is packed, but this model's .tflite needs a decoder of your own to use it.")


def check_possible(options: ExportOptions, spec: ModelSpec, scorer_path: str) -> ExportOptions:
    """Returns the options with each format settled as wanted or not."""
    from deepspeech_tf.models.build import weight_sizes  # it loads TensorFlow

    num_weights = sum(weight_sizes(spec).values())
    by_default = not (spec.base and num_weights > LARGE_ENCODER_WEIGHTS and options.export_onnx)
    options = dataclasses.replace(
        options,
        export_tflite=by_default or options.export_zip if options.export_tflite is None else options.export_tflite,
        export_savedmodel=by_default if options.export_savedmodel is None else options.export_savedmodel,
    )
    _check_flags(options)
    targets = Targets.of(options)
    if max(len(path.name.encode(errors="replace")) for path in vars(targets).values()) > _LONGEST_NAME_BYTES:
        flags = ", ".join(f"--{flag}" for flag in _NAME_FLAGS)
        raise UserError(f"The export's file names are too long. They are made of {flags}: shorten those.")
    files.require_writable(options.export_dir, "export_dir", folder=True)
    _check_replaceable(options, targets)
    if options.export_onnx:
        _check_onnx_replaceable(targets.folder, options.remove_export, scorer_path)
    tflite_bytes = 0
    if options.export_tflite:
        tflite_bytes = num_weights * (1 if options.export_quantize else 4)
        _check_fits_tflite(spec, num_weights, options.export_quantize)
    needed = tflite_bytes + (4 * num_weights if options.export_savedmodel else 0)
    if options.export_onnx:
        needed += num_weights * (1 if options.export_quantize else 4)
        needed += Path(scorer_path).stat().st_size if Path(scorer_path).is_file() else 0
    if options.export_zip:
        needed += tflite_bytes + _checked_scorer_bytes(scorer_path)
    _check_space(Path(options.export_dir).absolute(), needed)
    return options


def check_source_survives(options: ExportOptions, source: Path) -> None:
    """Refuse an export that would replace the very file that its model is loaded from."""
    target = Targets.of(options).tflite
    if not (options.export_dir and options.export_tflite is not False and target.exists() and source.exists()):
        return
    if source.is_dir() and not CheckpointStore(source).paths() and not prefixes_in(source):
        source = source / target.name
    if source.exists() and source.samefile(target):
        raise UserError(f"The export would replace {target}, the model that it starts from. Use another --export_dir.")


def _check_flags(options: ExportOptions) -> None:
    if "://" in options.export_dir:
        raise UserError(f"--export_dir {options.export_dir} is not a local folder. Export to one, and upload it.")
    if not (options.export_onnx or options.export_tflite or options.export_savedmodel):
        raise UserError(
            "With --export_onnx, --export_tflite and --export_savedmodel false, there is nothing to export."
        )
    if options.export_zip and not options.export_tflite:
        raise UserError("--export_zip packs the .tflite. Leave out --export_tflite false.")
    for flag in _NAME_FLAGS:
        name = getattr(options, flag)
        if not name or "/" in name or "\\" in name or not name.isprintable():
            raise UserError(
                f'--{flag} "{name}" is part of a file name, so it cannot be empty or hold a slash or a '
                "control character. The folder goes in --export_dir."
            )


def _check_replaceable(options: ExportOptions, targets: Targets) -> None:
    if files.is_input(targets.card):
        raise ProtectedFile(f"The model card would replace {targets.card}, an input. Use another --export_dir.")
    for path, wanted in ((targets.tflite, options.export_tflite), (targets.archive, options.export_zip)):
        if wanted and path.exists():
            _check_file(path, options.remove_export or path.is_dir() or is_our_export(path))
    if options.export_zip:
        files.require_writable(targets.archive.parent, "export_zip", folder=True)
    folder = targets.saved_model
    if options.export_savedmodel and folder.exists() and not (folder.is_dir() and is_our_export(folder)):
        raise UserError(
            f"{folder} exists, and deepspeech-tf did not write it. "
            "Move it, or use another --export_dir or --export_file_name."
        )


def _check_onnx_replaceable(folder: Path, overwrite: bool, scorer_path: str) -> None:
    for path in (folder / name for name in ONNX_FILES):
        if path.exists() and not (path.name == exported.SCORER_FILE and path.resolve() == Path(scorer_path).resolve()):
            _check_file(path, overwrite or exported.holds_export(folder) or bool(files.recorded_kind(path)))


def _check_file(path: Path, may_go: bool) -> None:
    """Of something that is where the export needs a file."""
    if files.is_input(path):
        raise ProtectedFile(f"The export would replace {path}, an input. Use another --export_dir.")
    if path.is_dir():
        raise UserError(f"{path} is a folder, where the export needs a file. Use another --export_dir.")
    if not may_go:
        raise UserError(
            f"{path} exists, and deepspeech-tf did not write it. Use another --export_dir, "
            "or pass --remove_export to overwrite it."
        )


def _check_fits_tflite(spec: ModelSpec, num_weights: int, int8: bool) -> None:
    without = "pass --export_tflite false for the other formats alone"
    int8_helps = suits_old_clients(spec)  # a whole-clip .tflite is converted in float32 first
    size = num_weights * (1 if int8 and int8_helps else 4)
    if size > _LARGEST_FLATBUFFER_BYTES:
        use_int8 = "int8 weights or " if int8_helps and not int8 else ""
        raise UserError(
            f"The .tflite of {spec.family.describe()} would take {size / 2**30:.1f} GiB, and its "
            f"format ends at 2. Use {use_int8}a lower {spec.family.size_flag}, or {without}."
        )
    if not suits_old_clients(spec):
        if spec.features.window_samples > _LONGEST_WINDOW_SAMPLES:
            raise UserError(
                f"This model's .tflite takes windows of at most {_LONGEST_WINDOW_SAMPLES:,} samples, not "
                f"{spec.features.window_samples:,}. Lower --feature_win_len, or {without}."
            )
        return
    if spec.alphabet.blank > contract.MAX_LABELS:
        raise UserError(
            f"A .tflite holds at most {contract.MAX_LABELS:,} labels, and {spec.alphabet.origin} has "
            f"{spec.alphabet.blank:,}. Train with --bytes_output_mode, or {without}."
        )
    if spec.features.feature_win_step > spec.features.feature_win_len:
        raise UserError(
            "The clients of a .tflite cannot skip audio between windows. Keep --feature_win_step at or "
            f"below --feature_win_len, or {without}."
        )


def _checked_scorer_bytes(scorer_path: str) -> int:
    if not scorer_path:
        return 0
    with open(scorer_path, "rb") as scorer:
        if not scorer.read(8).startswith(b"mmap lm "):
            raise UserError(
                f"--export_zip packs {scorer_path}, but clients read only a .scorer. Make one with "
                "build_scorer, or leave out --export_zip."
            )
    return Path(scorer_path).stat().st_size


def _check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if free < needed:
        raise UserError(
            f"The export takes {needed / 1e6:,.0f} MB, and {folder} has {free / 1e6:,.0f} MB free. "
            "Free some space, or use another --export_dir."
        )
