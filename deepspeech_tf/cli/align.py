"""`align`: a long recording and its rough text to times."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from deepspeech_tf import files
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.align import AlignOptions
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

if TYPE_CHECKING:
    from deepspeech_tf.config.load import Config
    from deepspeech_tf.data.alphabet import Alphabet
    from deepspeech_tf.inference.align_search import Heard

_ALIGNMENT = files.Kind("alignment")


def _listen(config: "Config", recording: str) -> tuple["Heard", "Alphabet"]:
    from deepspeech_tf.inference.align_search import hear
    from deepspeech_tf.inference.loading import transcriber_for

    model = transcriber_for(dataclasses.replace(config, decoding=DecodingOptions(greedy=True)))
    return hear(model.logits(recording), model.spec.alphabet, model.frame_s), model.spec.alphabet


def _align(invocation: Invocation) -> None:
    from deepspeech_tf.data.audio import reading
    from deepspeech_tf.data.spelling import merge_pairs
    from deepspeech_tf.inference import align_output
    from deepspeech_tf.inference.align_text import read_text_lines
    from deepspeech_tf.inference.alignment import align

    options, config = invocation.section(AlignOptions), invocation.config()
    if len(invocation.arguments) != 1 or not options.text or not options.output_dir:
        raise UserError(
            "Name one recording, its text and a folder: "
            "align --checkpoint_dir RUN --text talk.txt --output_dir DIR talk.wav"
        )
    [recording] = invocation.arguments
    target, problems = align_output.paths(Path(options.output_dir), recording, options.output_format)
    files.require_writable(options.output_dir, "output_dir", folder=True)
    for path in (target, problems):
        files.require_replaceable(path, _ALIGNMENT, "output_dir")
    reading.require_audio(recording)
    merge_pairs(config.text.merge_characters)  # a malformed flag fails before the model runs
    lines = read_text_lines(options.text, config.text.keep_characters, None if options.text_checked else recording)

    heard, alphabet = _listen(config, recording)
    alignment = align(lines, heard, alphabet, config.text, options.max_duration_s)
    align_output.require_match(alignment, options.text, recording)
    duration_s = max(float(heard.pieces_s.max()), reading.duration_s(recording) or 0)
    if listing := align_output.problems_text(alignment):
        files.write_text(problems, listing, _ALIGNMENT)
    else:
        files.remove(problems, _ALIGNMENT)
    align_output.announce(alignment, problems, for_training=options.output_format == "csv")
    content = align_output.result_text(alignment, options.output_format, recording, target, duration_s)
    files.write_text(target, content, _ALIGNMENT)
    log.info("Wrote %s.", target)


COMMAND = Command(
    "align",
    "A long recording and its rough text to clips to train on, or to ELAN, Praat or subtitle files.",
    [AlignOptions, CheckpointOptions, TextOptions, DeviceOptions, FeatureOptions, ModelOptions],
    _align,
    arguments="RECORDING",
    unused=("normalize_text",),
    takes_train_flags=True,
)
