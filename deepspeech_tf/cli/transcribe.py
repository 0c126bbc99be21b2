"""`transcribe`: audio files to text, JSON, subtitles, or drafts to correct."""

from collections.abc import Sequence
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.transcribe import TranscribeOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.errors import ProtectedFile, UserError

_TRANSCRIPT = files.Kind("transcript")
_EXTENSIONS = {"text": "txt", "textgrid": "TextGrid"}  # where they differ from the format's name


def _targets(inputs: Sequence[str], options: TranscribeOptions) -> dict[str, Path]:
    """The output file of each input. Empty if the output is printed."""
    if not options.output_dir:
        if len(inputs) > 1 and options.output_format not in ("text", "json"):
            raise UserError(
                f"With --output_format {options.output_format}, each recording needs a file. Pass --output_dir."
            )
        return {}
    files.require_writable(options.output_dir, "output_dir", folder=True)
    extension = _EXTENSIONS.get(options.output_format, options.output_format)
    owners: dict[Path, str] = {}
    for name in inputs:
        target = Path(options.output_dir) / f"{Path(name).stem}.{extension}"
        if owners.setdefault(target, name) != name:
            raise UserError(
                f"{owners[target]} and {name} would both be written to {target}. "
                "Rename one, or transcribe them into different folders."
            )
    return {name: target for target, name in owners.items()}


def _may_write(target: Path) -> bool:
    try:
        files.require_replaceable(target, _TRANSCRIPT, "output_dir")
    except ProtectedFile as error:
        log.error("%s", error)
        return False
    return True


def _transcribe(invocation: Invocation) -> None:
    from deepspeech_tf.data.audio import reading

    inputs, options = invocation.arguments, invocation.section(TranscribeOptions)
    if not inputs:
        raise UserError("Name the audio files: transcribe --checkpoint_dir DIR FILE...")
    targets = _targets(inputs, options)
    if not any(Path(name).exists() for name in inputs):
        reading.require_audio(inputs[0])
    # One corrected file does not hold up the rest of a folder.
    pending = [name for name in inputs if not targets or _may_write(targets[name])]
    if not pending:
        raise UserError("Nothing was transcribed; see above.")
    from deepspeech_tf.inference import formats
    from deepspeech_tf.inference.loading import transcriber_for

    transcriber = transcriber_for(invocation.config(), options.split_at_pauses)
    if options.output_format not in ("text", "srt", "vtt"):
        log.info("%s", transcriber.rater.description)
    failed = len(inputs) - len(pending)
    for name in pending:
        try:
            output = formats.draft_text(transcriber.transcribe(name), options.output_format, name, targets.get(name))
            if targets:
                files.write_text(targets[name], output, _TRANSCRIPT)
                log.info("Wrote %s.", targets[name])
            else:
                print(output, end="", flush=True)
        except (reading.AudioError, ProtectedFile) as error:
            log.error("%s", error)
            failed += 1
            if not targets and options.output_format == "text":
                print(flush=True)  # so that line N is still file N
    if failed:
        raise UserError(f"{failed} of {count(len(inputs), 'file')} could not be transcribed; see above.")


COMMAND = Command(
    "transcribe",
    "Recordings of any length to text, JSON, subtitles, or drafts for ELAN, Praat or a spreadsheet.",
    [TranscribeOptions, CheckpointOptions, DecodingOptions, DeviceOptions, TextOptions, FeatureOptions, ModelOptions],
    _transcribe,
    arguments="FILE...",
    unused=("normalize_text", "keep_characters", "merge_characters", "scorer_text"),
    takes_train_flags=True,
)
