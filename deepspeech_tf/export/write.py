"""Export: write the models aside, check them against the checkpoint, then put them in place."""

import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError
from deepspeech_tf.export import usage, verify
from deepspeech_tf.export.card import write_card
from deepspeech_tf.export.plan import STAMP, Targets, check_possible, is_our_export
from deepspeech_tf.export.saved_model import ALPHABET_ASSET, write_saved_model
from deepspeech_tf.export.tflite import build_tflite
from deepspeech_tf.export.tflite_clip import build_clip_tflite
from deepspeech_tf.models.build import build_model
from deepspeech_tf.ops import native


def export_model(
    spec: ModelSpec, weights: Mapping[str, np.ndarray], options: ExportOptions, scorer_path: str = ""
) -> list[Path]:
    """Write what `options` ask for, and return the paths. A failure leaves an earlier export as it was."""
    if not options.export_dir:
        raise UserError("Name the folder to export into with --export_dir.")
    check_possible(options, spec, scorer_path)
    if broken := [name for name, value in weights.items() if not np.isfinite(value).all()]:
        raise UserError(f"{broken[0]} holds NaN or infinity, so there is no usable model to export.")
    targets = Targets.of(options)
    shutil.rmtree(targets.staging, ignore_errors=True)  # left by an export that was killed
    targets.staging.mkdir(parents=True)
    try:
        # On the CPU, the check has full float32 precision, and takes no memory from a GPU.
        with tf.device("/CPU:0"), native.as_without_gpu(), native.plain_ops():
            staged = _stage(spec, weights, options, targets)
        for target, source in staged.items():
            _put_in_place(source, target)
    finally:
        shutil.rmtree(targets.staging, ignore_errors=True)
    written = list(staged)
    if write_card(targets.card, spec, options):
        written.append(targets.card)
    if options.export_zip:
        _write_archive(targets, scorer_path)
        written.append(targets.archive)
    log.info("Exported %s.", ", ".join(map(str, written)))
    for path in (targets.tflite, targets.saved_model, targets.archive):
        if path not in written and path.exists() and is_our_export(path):
            log.warning("%s is from an earlier export, and was not renewed.", path)
    if not usage.suits_old_clients(spec):
        log.info("This runs it:\n%s", usage.example(str(written[0]), options.export_tflite))
    elif options.export_tflite:
        log.info("The .tflite is for the clients stt and deepspeech-tflite. The plain deepspeech reads only .pb.")
    else:
        log.warning("--export_tflite false gives no .pb, only the SavedModel, which no DeepSpeech client reads.")
    return written


def _stage(
    spec: ModelSpec, weights: Mapping[str, np.ndarray], options: ExportOptions, targets: Targets
) -> dict[Path, Path]:
    """Where each model belongs -> where it lies, written and checked."""
    model = build_model(spec, weights)
    streaming = usage.suits_old_clients(spec)
    probe = verify.make_probe(model, spec, options.n_steps if streaming else 1)
    staged = {}
    if options.export_tflite:
        int8 = options.export_quantize
        staged[targets.tflite] = path = targets.staging / "model.tflite"
        with files.atomic_write(path) as file:
            file.write((build_tflite if streaming else build_clip_tflite)(spec, weights, options))
        if streaming:
            difference = verify.check_tflite(path, spec, probe, n_steps=options.n_steps, int8=int8)
        else:
            difference = verify.check_clip_tflite(path, probe, int8=int8)
        _report(f"{'int8' if int8 else 'float'} .tflite of {path.stat().st_size / 1e6:.1f} MB", difference)
        if difference > verify.INT8_WARNING:
            log.warning("int8 weights change this model more than usual. --export_quantize false keeps it exact.")
    if options.export_savedmodel:
        staged[targets.saved_model] = path = targets.staging / "saved_model"
        try:
            write_saved_model(path, model, spec)
        except tf.errors.OpError as error:  # TensorFlow's word for a full disk and the like
            raise UserError(f"{targets.saved_model} cannot be written: {error.message}") from None
        _report("SavedModel", verify.check_saved_model(path, probe))
    return staged


def _report(kind: str, difference: float) -> None:
    log.info("Checked the %s: its outputs are within %.2f%% of the checkpoint's.", kind, 100 * difference)


def _put_in_place(source: Path, target: Path) -> None:
    if not (source.is_dir() and target.exists()):
        source.replace(target)
        return

    # Whatever the user has added to the earlier SavedModel goes along into the new one.
    def renewed(folder: str, names: list[str]) -> list[str]:
        place = source / os.path.relpath(folder, target)
        return [name for name in names if (place / name).is_file() or place / name == source / ALPHABET_ASSET]

    shutil.copytree(target, source, symlinks=True, ignore=renewed, dirs_exist_ok=True)
    earlier = target.rename(source.with_name("earlier"))
    try:
        source.rename(target)
    except BaseException:
        earlier.rename(target)
        raise


def _write_archive(targets: Targets, scorer_path: str) -> None:
    if not scorer_path:
        log.warning("%s holds no language model, as --scorer_path was not given.", targets.archive)
    with (
        files.atomic_write(targets.archive) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive,
    ):
        archive.comment = STAMP
        for path in (targets.tflite, targets.card, *([Path(scorer_path)] if scorer_path else [])):
            archive.write(path, path.name)
