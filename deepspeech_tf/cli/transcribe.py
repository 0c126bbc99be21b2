"""`transcribe`: audio files to text, JSON or subtitles."""

from collections.abc import Callable, Sequence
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
from deepspeech_tf.errors import UserError


def _targets(inputs: Sequence[str], options: TranscribeOptions) -> dict[str, Path]:
    if not options.output_dir:
        if len(inputs) > 1 and options.output_format in ("srt", "vtt"):
            raise UserError("Subtitles for several files need a file each. Pass --output_dir.")
        return {}
    files.require_writable(options.output_dir, "output_dir", folder=True)
    extension = options.output_format.replace("text", "txt")
    owners: dict[Path, str] = {}
    for name in inputs:
        target = Path(options.output_dir) / f"{Path(name).stem}.{extension}"
        if owners.setdefault(target, name) != name:
            raise UserError(f"{owners[target]} and {name} would both be written to {target}. Rename one.")
    return {name: target for target, name in owners.items()}


def _keep_reference(target: Path, audio: Path, output: str) -> None:
    """A file of that name beside the audio may be a transcript that somebody typed."""
    kept = target.with_name(f"{target.name}.original")
    if not target.is_file() or kept.exists() or not target.parent.samefile(audio.parent):
        return
    if target.read_bytes() != output.encode():
        log.warning("%s was there already, and is kept as %s.", target, target.rename(kept))


def _transcribe(invocation: Invocation) -> None:
    from deepspeech_tf import api
    from deepspeech_tf.data.audio import reading
    from deepspeech_tf.inference import transcript

    inputs, options = invocation.arguments, invocation.section(TranscribeOptions)
    if not inputs:
        raise UserError("Name the audio files: transcribe --checkpoint_dir DIR FILE...")
    targets = _targets(inputs, options)
    if not any(Path(name).exists() for name in inputs):
        reading.require_audio(inputs[0])
    forms: dict[str, Callable[[transcript.Transcript, str], str]] = {
        "text": lambda result, _: result.text + "\n",
        "json": transcript.to_json,
        "srt": lambda result, _: transcript.to_srt(result),
        "vtt": lambda result, _: transcript.to_vtt(result),
    }
    transcriber = api.transcriber_for(invocation.config(), options.split_at_pauses)
    failed = 0
    for name in inputs:
        try:
            output = forms[options.output_format](transcriber.transcribe(name), name)
        except reading.AudioError as error:
            log.error("%s", error)
            failed += 1
            if not targets and options.output_format == "text":
                print(flush=True)  # so that line N is still file N
            continue
        if targets:
            _keep_reference(targets[name], Path(name), output)
            files.write_text(targets[name], output)
            log.info("Wrote %s.", targets[name])
        else:
            print(output, end="", flush=True)
    if failed:
        raise UserError(f"{failed} of {count(len(inputs), 'file')} could not be read; see above.")


COMMAND = Command(
    "transcribe",
    "Audio files to text, one line a file, or to JSON or subtitles with word timings.",
    [
        *(TranscribeOptions, CheckpointOptions, DecodingOptions, DeviceOptions),
        *(TextOptions, FeatureOptions, ModelOptions),
    ],
    _transcribe,
    arguments="FILE...",
    unused=("normalize_text",),
    takes_train_flags=True,
)
