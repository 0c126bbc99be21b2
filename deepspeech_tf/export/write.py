"""Export: stage the models, check them against the checkpoint, keep any earlier model, then put them in place."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints import exported
from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import command_line, log
from deepspeech_tf.decoding.run import fingerprint, scorer_to_pack
from deepspeech_tf.errors import UserError
from deepspeech_tf.export import usage, verify
from deepspeech_tf.export.card import card_text, is_untouched, licence, was_ours
from deepspeech_tf.export.folder import stage_folder
from deepspeech_tf.export.origin import Origin, origin_of
from deepspeech_tf.export.plan import ONNX_FILES, README_FILE, STAMP, Targets, check_possible, is_our_export
from deepspeech_tf.export.saved_model import ALPHABET_ASSET, write_saved_model
from deepspeech_tf.export.tflite import build_tflite
from deepspeech_tf.export.tflite_clip import build_clip_tflite
from deepspeech_tf.inference import confidence
from deepspeech_tf.models.build import build_model
from deepspeech_tf.ops import native

_KIND = "export of"  # and then the weights' digest


def export_run(config: Config, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> list[Path]:
    """As `export_model`, with all that the options and the model's run add."""
    origin = origin_of(config, spec, weights) if config.export.export_onnx else None
    return export_model(spec, weights, config.export, scorer_to_pack(config, spec, weights), origin)


def export_model(
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    options: ExportOptions,
    scorer_path: str = "",
    origin: Origin | None = None,
) -> list[Path]:
    """Write what `options` ask for, and return the paths. A failure leaves an earlier export as it was.

    `scorer_path` is for --export_zip.
    """
    if not options.export_dir:
        raise UserError("Name the folder to export into with --export_dir.")
    asked = options.export_tflite or options.export_savedmodel or options.export_zip or not options.export_onnx
    options, origin = check_possible(options, spec, scorer_path), origin or Origin()
    trained = (name for name in weights if not spec.base or layer_of(name) not in spec.base.layers)
    if broken := [name for name in trained if not np.isfinite(weights[name]).all()]:
        raise UserError(f"{broken[0]} holds NaN or infinity, so there is no usable model to export.")
    targets, checkpoint = Targets.of(options), fingerprint(spec, weights)
    shutil.rmtree(targets.staging, ignore_errors=True)  # left by an export that was killed
    targets.staging.mkdir(parents=True)
    try:
        staged: dict[Path, Path] = {}
        # On the CPU, the check has full float32 precision, and takes no memory from a GPU.
        with tf.device("/CPU:0"), native.as_without_gpu(), native.plain_ops():
            model = build_model(spec, weights)
            try:
                staged |= _stage_tensorflows(model, spec, weights, options, targets)
            except Exception:  # TensorFlow Lite's converter has errors of its own
                if asked or usage.suits_old_clients(spec):
                    raise
                log.warning("The .tflite or the SavedModel failed, so both are left out. --export_tflite shows why.")
                options = dataclasses.replace(options, export_tflite=False, export_savedmodel=False)
            if staged:
                _stage_card_and_archive(staged, spec, options, targets, scorer_path)
            if options.export_onnx:
                (folder := targets.staging / "onnx").mkdir()
                stage_folder(folder, model, spec, checkpoint, origin, options)
                staged |= _onnx_targets(folder, targets.folder, origin, options.remove_export)
        kind = f"{_KIND} {checkpoint[:16]}{spec.base.sha256[:16] if spec.base else ''}"
        outdated = _outdated(targets.folder, staged, origin) if options.export_onnx else []
        _install(staged, outdated, targets, kind, options.remove_export)
    finally:
        shutil.rmtree(targets.staging, ignore_errors=True)
    _announce(list(staged), spec, origin, options, targets)
    return list(staged)


def _announce(written: list[Path], spec: ModelSpec, origin: Origin, options: ExportOptions, targets: Targets) -> None:
    log.info("Exported %s.", ", ".join(map(str, written)))
    for path in (targets.tflite, targets.saved_model, targets.archive):
        if path not in written and path.exists() and is_our_export(path):
            log.warning("%s is from an earlier export, and was not renewed.", path)
    if options.export_license and licence(spec.base, options.export_license).lower() != options.export_license.lower():
        log.warning("--export_license has no effect: the card names the encoder's licence, which binds this model.")
    if options.export_tflite or options.export_savedmodel:
        if not usage.suits_old_clients(spec):
            log.info("This runs %s:\n%s", written[0].name, usage.example(str(written[0]), bool(options.export_tflite)))
        elif options.export_tflite:
            log.info("The .tflite is for the clients stt and deepspeech-tflite. The plain deepspeech reads only .pb.")
        else:
            log.warning("--export_tflite false gives no .pb, only the SavedModel, which no DeepSpeech client reads.")
    if not options.export_onnx:
        if exported.holds_export(targets.folder):
            log.warning("%s is from an earlier export, and was not renewed.", targets.folder / exported.MODEL_FILE)
        return
    if origin.scorer:
        log.info("%s holds words and phrases of the scorer's text. --greedy leaves it out.", exported.SCORER_FILE)
    if not options.export_language:
        log.info("Before you publish it, name its language with --export_language.")
    command = command_line("transcribe", "--checkpoint_dir", targets.folder, "clip.wav")
    log.info("%s shows how to run it in sherpa-onnx. Here: deepspeech-tf %s", README_FILE, command)


def _onnx_targets(staged: Path, folder: Path, origin: Origin, overwrite: bool) -> dict[Path, Path]:
    """Where each file belongs -> where it lies. export.json comes last, since it makes the folder an export."""
    names = [name for name in (README_FILE, confidence.FILE, *ONNX_FILES) if (staged / name).exists()]
    readme = folder / README_FILE
    if readme.exists() and not (is_untouched(readme) or (overwrite and was_ours(readme))):
        log.warning("%s holds your own text, so it is kept. Move it away to get this model's card.", readme)
        names.remove(README_FILE)
    return {folder / name: staged / name for name in names if not _is_source(folder / name, origin)}


def _is_source(path: Path, origin: Origin) -> bool:
    """Whether the file to be copied here is this very one, as when a run is exported into its own folder."""
    return path.exists() and any(source and path.samefile(source) for source in (origin.scorer, origin.confidence))


def _outdated(folder: Path, staged: Collection[Path], origin: Origin) -> list[Path]:
    """The files of an earlier export that this one has no use for."""
    paths = (folder / name for name in (confidence.FILE, *ONNX_FILES))
    unused = (path for path in paths if path not in staged and not _is_source(path, origin))
    return [path for path in unused if (files.recorded_kind(path) or "").startswith(_KIND)]


def _stage_tensorflows(
    model: keras.Model, spec: ModelSpec, weights: Mapping[str, np.ndarray], options: ExportOptions, targets: Targets
) -> dict[Path, Path]:
    """The .tflite and the SavedModel: where each belongs -> where it lies, written and checked."""
    if not (options.export_tflite or options.export_savedmodel):
        return {}
    streaming = usage.suits_old_clients(spec)
    probe = verify.make_probe(model, spec, options.n_steps if streaming else 1)
    staged = {}
    if options.export_tflite:
        int8 = options.export_quantize
        staged[targets.tflite] = path = targets.staging / "model.tflite"
        path.write_bytes(build_tflite(spec, weights, options) if streaming else build_clip_tflite(model, spec, options))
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


def _stage_card_and_archive(
    staged: dict[Path, Path], spec: ModelSpec, options: ExportOptions, targets: Targets, scorer_path: str
) -> None:
    card = targets.card
    if card.is_dir() or (card.exists() and not options.remove_export and not is_untouched(card)):
        log.warning("%s was edited, so it is kept as it is. Delete it to get a new model card.", card)
    else:
        staged[card] = targets.staging / "card.md"
        staged[card].write_bytes(card_text(spec, options).encode(errors="replace"))
    if not options.export_zip:
        return
    members = [targets.tflite, card]
    if scorer_path:
        members.append(Path(scorer_path))
    else:
        log.warning("%s holds no language model, as --scorer_path was not given.", targets.archive)
    path = targets.staging / "archive.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        archive.comment = STAMP
        for member in members:
            archive.write(staged.get(member, member), member.name)
    staged[targets.archive] = path


def _install(staged: Mapping[Path, Path], outdated: list[Path], targets: Targets, kind: str, overwrite: bool) -> None:
    """Replace what is this same model's and unchanged. Whatever else is in the way is kept, unless `overwrite`."""
    if targets.saved_model in staged and targets.saved_model.exists():
        _copy_additions(targets.saved_model, staged[targets.saved_model])
    if not overwrite:
        in_the_way = [path for path in (*staged, *outdated) if path.exists()]
        _keep_earlier([path for path in in_the_way if files.recorded_kind(path) != kind], targets)
    for path in outdated:
        path.unlink(missing_ok=True)
    for target, source in staged.items():
        if source.is_file():
            with source.open("rb") as content, files.overwrite(target, kind) as file:
                shutil.copyfileobj(content, file)
            continue
        files.record(source, target, kind)
        if os.path.lexists(target):
            target.rename(targets.staging / "replaced")
        try:
            source.rename(target)
        except BaseException:
            with contextlib.suppress(OSError):
                (targets.staging / "replaced").rename(target)
            raise


def _copy_additions(earlier: Path, new: Path) -> None:
    """Whatever the user has added to the earlier SavedModel goes along into the new one."""

    def renewed(folder: str, names: list[str]) -> list[str]:
        place = new / os.path.relpath(folder, earlier)
        return [name for name in names if (place / name).is_file() or place / name == new / ALPHABET_ASSET]

    shutil.copytree(earlier, new, symlinks=True, ignore=renewed, dirs_exist_ok=True)


def _keep_earlier(paths: Collection[Path], targets: Targets) -> None:
    if not paths:
        return
    folders = (targets.folder / f"earlier-export-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not os.path.lexists(folder))
    folder.mkdir()
    for path in paths:
        shutil.move(path, folder / path.name)
    log.info("The earlier export is kept in %s. With --remove_export it would be overwritten.", folder)
