"""Wherever a checkpoint can be named: open it, whatever its kind, and settle its alphabet and sizes."""

import contextlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.checkpoints import archive, exported
from deepspeech_tf.checkpoints.original import foreign
from deepspeech_tf.checkpoints.pretrained import hub
from deepspeech_tf.checkpoints.pretrained.source import holds_pretrained, open_pretrained
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import Base, ModelSpec, StoredModel
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import build_section
from deepspeech_tf.console import log
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet, read_alphabet, typed_alphabet
from deepspeech_tf.errors import UserError

ALPHABET_FILE = "alphabet.txt"
# What a file means by not saying: DeepSpeech's own files, and our checkpoints of format 1.
_DEEPSPEECH_SETTINGS = {"model": "deepspeech1", "feature_type": "mfcc", "feature_normalization": "none"}


def holds_model(path: Path) -> bool:
    return _is_ours(path) or holds_pretrained(path) or foreign.holds_foreign(path)


def _is_ours(path: Path) -> bool:
    return bool(CheckpointStore(path).paths()) or archive.is_checkpoint(path)


def open_model(path: Path, which: str, language: str = "") -> StoredModel:
    """`which` is "best", "last", or "auto" for the best, else the last. `language` chooses MMS's adapters."""
    if CheckpointStore(path).paths():
        return CheckpointStore(path).open(which).model
    if archive.is_checkpoint(path):
        return archive.read_checkpoint(path).model
    if holds_pretrained(path) and not foreign.holds_foreign(path):
        return open_pretrained(path, language)
    if exported.holds_export(path) and not foreign.holds_foreign(path):
        raise UserError(
            f"{path} is an export, which only `transcribe`, `evaluate` and `align` can use. Name the run that it was "
            "exported from."
        )
    if (path.exists() or foreign.holds_foreign(path)) and (model := foreign.open_foreign(path, which)):
        return model
    below = sorted(each for each in path.iterdir() if CheckpointStore(each).paths()) if path.is_dir() else []
    raise UserError(
        f"There is no checkpoint in {path}{'' if path.exists() else ', which does not exist'}. "
        + (f"Did you mean {below[0]}?" if below else "Name the folder that `train` saved in, or a model file.")
    )


def source_alphabet(model: StoredModel, path: Path, config: Config, typed: Alphabet | None) -> Alphabet | None:
    """The alphabet that the model was trained with, if it can be told. `typed` is the last resort."""
    named = config.checkpoints.source_alphabet_path
    if model.alphabet is not None:
        if named:
            log.warning("--source_alphabet_path has no effect, since this checkpoint stores its alphabet.")
        return model.alphabet
    beside = (path if path.is_dir() else path.parent) / ALPHABET_FILE
    # Coqui leaves an alphabet beside a bytes-mode checkpoint too.
    if named or (beside.is_file() and model.num_classes != BYTES.num_classes):
        alphabet = read_alphabet(named or beside)
        if alphabet.num_classes != model.num_classes:
            raise UserError(
                f"{alphabet.origin} has {alphabet.blank} labels, but the checkpoint was trained with "
                f"{model.num_classes - 1}. Name its own alphabet with --source_alphabet_path."
            )
        log.info("The checkpoint stores no alphabet. Taking it from %s.", alphabet.origin)
        return alphabet
    for guess in (ENGLISH, typed, BYTES):
        if guess is not None and guess.num_classes == model.num_classes:
            log.warning(
                "The checkpoint stores no alphabet. It has %d outputs, so it is assumed to be %s. "
                "If it is not, name it with --source_alphabet_path.",
                model.num_classes,
                guess.origin,
            )
            return guess
    return None


def unknown_alphabet(model: StoredModel) -> UserError:
    return UserError(
        f"{model.description} stores no alphabet, and was trained with one of {model.num_classes - 1} labels. "
        "Name that file with --source_alphabet_path."
    )


def same_alphabet(model: StoredModel, path: Path, config: Config) -> Alphabet:
    """The model's alphabet, which any typed one must equal."""
    typed = typed_alphabet(config.text)
    own = source_alphabet(model, path, config, typed)
    new_language = (
        "To fine-tune on the new alphabet, train with --drop_source_layers 1, "
        f"--load_checkpoint_dir {shlex.quote(str(path))} and a new --save_checkpoint_dir."
    )
    if own is None:
        sizes = f" {typed.origin} has {typed.blank}. {new_language}" if typed else ""
        raise UserError(f"{unknown_alphabet(model)}{sizes}")
    if typed is not None and typed != own:
        guessed = own is ENGLISH and model.alphabet is None and typed.num_classes == own.num_classes
        doubt = (
            " If it was trained with this one after all, pass that as --source_alphabet_path too." if guessed else ""
        )
        flag = "--bytes_output_mode" if typed.bytes_mode else "--alphabet_config_path"
        raise UserError(
            f"The alphabet is not the one that {model.description} was trained with:\n{own.difference(typed)}\n"
            f"To use the checkpoint's own, leave out {flag}. {new_language}{doubt}"
        )
    return own


def spec_of(model: StoredModel, config: Config, alphabet: Alphabet) -> ModelSpec:
    """Sizes and features come from the model. Flags fill in only what its file does not record."""
    settings = {**_DEEPSPEECH_SETTINGS, **model.settings}
    for name, stored in settings.items():
        if config.given.get(name, stored) != stored:
            raise UserError(
                f"--{name} is {config.given[name]}, but {model.description} has {stored}. Leave the flag out "
                "to use the checkpoint, or train from scratch in a new --checkpoint_dir."
            )
    values = {**config.given, **settings}
    return ModelSpec(
        build_section(ModelOptions, values),
        build_section(FeatureOptions, values),
        alphabet,
        model.trained_on,
        model.base,
    )


def source_paths(config: Config) -> list[str]:
    """Both ways of finding the source, so that it is known again after the two folders have moved."""
    if hub.is_address(config.load_dir):
        return [f"hf://{hub.parse(config.load_dir)[0]}"]
    source = config.load_dir.resolve()
    same_drive = source.drive == config.save_dir.resolve().drive
    return [str(source), os.path.relpath(source, config.save_dir.resolve()) if same_drive else str(source)]


def _names_two_folders(config: Config) -> bool:
    options = config.checkpoints
    return config.loads_elsewhere and bool(options.save_checkpoint_dir or options.checkpoint_dir)


def _is_done_transfer(config: Config) -> bool:
    saved = CheckpointStore(config.save_dir)
    has_result = _names_two_folders(config) and bool(saved.paths())
    return has_result and bool(set(saved.last_progress()["source"]) & set(source_paths(config)))


def _model_folder(config: Config) -> Path:
    """The load folder, unless the flags are those of a transfer that has been done: then, its result."""
    if not _names_two_folders(config):
        return config.load_dir
    if _is_done_transfer(config):
        log.info("Using %s, which was fine-tuned from %s.", config.save_dir, config.load_dir)
        return config.save_dir
    log.warning("Using %s, since %s holds no model that was fine-tuned from it.", config.load_dir, config.save_dir)
    return config.load_dir


def load_for_use(config: Config) -> tuple[ModelSpec, Mapping[str, np.ndarray]]:
    """The model to test, transcribe with or export, whole: no layer is ever dropped here."""
    path = _model_folder(config)
    model = open_model(path, config.checkpoints.load_evaluate, config.checkpoints.source_language)
    if model.base and model.alphabet is None:
        raise UserError(
            f"{model.description} has no CTC output layer, so it cannot write text by itself. Train one: train "
            f"--config pretrained --load_checkpoint_dir {shlex.quote(model.base.name)} --checkpoint_dir NEW_FOLDER."
        )
    spec = spec_of(model, config, same_alphabet(model, path, config))
    log.info("Loaded %s.", model.description)
    announce_licence(model.base)
    return spec, model.weights


def export_for_use(config: Config) -> exported.Export | None:
    """The export that the options name. None if they name a model for `load_for_use`, as a run's folder always does."""
    path = config.load_dir
    if _is_ours(path) or _is_done_transfer(config):
        return None
    if not exported.holds_export(path):
        if not holds_model(path):
            _refuse_part_of_export(path)
            open_model(path, "auto")  # says what is wrong, before TensorFlow is asked for
        return None
    export = exported.read_export(_model_folder(config))
    model = StoredModel(export.description, {}, export.spec.settings, export.spec.alphabet)
    spec_of(model, config, same_alphabet(model, path, config))  # typed flags must agree with it
    log.info("Loaded %s.", export.description)
    announce_licence(export.spec.base)
    return export


def _refuse_part_of_export(path: Path) -> None:
    if (path.suffix == ".onnx" and path.is_file()) or (path / exported.MODEL_FILE).is_file():
        raise UserError(
            f"{path} is not a whole export: that is a folder with {exported.MODEL_FILE} and a sound "
            f"{exported.DESCRIPTION_FILE}, under those names. Copy all of the folder that `export` wrote."
        )


def announce_licence(base: Base | None) -> None:
    if base is None:
        return
    if base.allows_any_use:
        log.info("The licence of %s is %s, which allows any use.", base.name, base.licence)
    elif base.licence:
        log.warning("The licence of %s is %s. It binds every model that is built on it.", base.name, base.licence)
    else:
        log.warning("%s names no licence. Find it out before you hand on a model that is built on it.", base.name)


def write_alphabet_beside(folder: Path, alphabet: Alphabet) -> None:
    """A copy for people and for `build_scorer`. A file that the user put there is never overwritten."""
    path = folder / ALPHABET_FILE
    with contextlib.suppress(UserError):
        if alphabet.bytes_mode or (path.is_file() and read_alphabet(path) == alphabet):
            return
    files.write_or_keep(path, alphabet.to_text(), files.Kind("run alphabet"))
