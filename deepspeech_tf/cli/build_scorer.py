"""`build_scorer`: text or an ARPA model to a .scorer."""

import os

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import ScorerOptions
from deepspeech_tf.console import log

_FOR_TEXT_ONLY = ("arpa_order", "top_k", "prune_count", "exclude_files", "keep_spaces")


def _build(invocation: Invocation) -> None:
    from deepspeech_tf.decoding.lm.build import build_scorer

    options = invocation.section(ScorerOptions)
    if options.arpa and (unused := [f"--{name}" for name in _FOR_TEXT_ONLY if name in invocation.given]):
        log.warning("No effect with --arpa, whose model is packaged as it is: %s.", ", ".join(unused))
    model = build_scorer(options, invocation.section(TextOptions))
    sizes = ", ".join(f"{len(level.keys):,} {length}-grams" for length, level in enumerate(model.levels, 1))
    size = os.path.getsize(options.output)
    shown = f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    print(f"Wrote {options.output} ({shown}): {sizes}. Use it with --scorer_path.")


COMMAND = Command(
    "build_scorer",
    "Turn text into a .scorer, the language model of beam search.\n"
    "It can spell words that the text lacks. DeepSpeech's and Coqui's clients load it too, and write only its words.",
    (ScorerOptions, TextOptions),
    _build,
)
