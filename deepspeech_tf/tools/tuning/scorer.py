"""What `tune` does without a search space: run the model over the dev set once, and tune the scorer on that."""

import dataclasses
import os
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.tune import TuneOptions
from deepspeech_tf.console import command_line, count, log
from deepspeech_tf.data.manifests.listing import Listing, read_listings
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.decoding.lm import arpa, kenlm
from deepspeech_tf.decoding.lm.scorer import SCORER_FILE, Scorer, store_weights
from deepspeech_tf.errors import UserError, explain_os_error
from deepspeech_tf.tools.tuning import scorer_weights


def tune_scorer(config: Config, options: TuneOptions) -> str:
    """Returns the text to print."""
    if options.objective == "loss":
        raise UserError("--objective loss does not depend on the scorer. Use wer or cer.")
    if config.decoding.lm_alpha is not None or config.decoding.lm_beta is not None:
        log.warning(
            "--lm_alpha and --lm_beta have no effect on tune. From now on leave them out: they beat a scorer's."
        )
    config, listings = _dev_only(config)

    from deepspeech_tf import job
    from deepspeech_tf.checkpoints import sources
    from deepspeech_tf.decoding.beam import BeamDecoder
    from deepspeech_tf.decoding.build import build_decoder
    from deepspeech_tf.devices import runtime
    from deepspeech_tf.devices.memory import out_of_memory_explained

    devices = runtime.start(config.devices)
    spec, weights = sources.load_for_use(config)
    decoder = build_decoder(dataclasses.replace(config.decoding, lm_alpha=None, lm_beta=None), spec.alphabet)
    assert isinstance(decoder, BeamDecoder) and decoder.scorer
    output = output_for(decoder.scorer)
    with out_of_memory_explained():
        evaluator, corpus = job.evaluator_for(config, listings, devices, spec, weights)
        dev_clips = [
            (clips.samples[index].transcript, logits.copy())  # a view would keep its whole padded batch
            for clips in corpus.sets
            for index, logits, _ in evaluator.logits(clips, config.training.dev_batch_size)
        ]
    transcripts = [text for text, _ in dev_clips]
    if unknown := decoder.unknown_words(transcripts):
        lacking = f"{count(len(unknown), 'word')} of these transcripts ({count(unknown.total(), 'use')} in all)"
        log.warning("The scorer lacks %s, which no weights can get right.", lacking)
    notice = ""
    if seen := decoder.seen_sentences(transcripts):
        notice = (
            f"The scorer has seen {seen:,} of these {count(len(transcripts), 'sentence')}, so the error rates flatter "
            "it, and the weights trust it too much. Build it again with the dev set in --exclude_files, and tune that."
        )
        log.warning("%s", notice)
    choice = scorer_weights.choose(
        dev_clips, decoder, options, config.decoding.beam_width or scorer_weights.SEARCH_BEAM_WIDTH
    )
    return "\n".join(filter(None, [notice, store(choice, decoder.scorer.name, output)]))


def output_for(scorer: Scorer) -> str | None:
    """Where the weights will go: into a scorer of ours, into a copy of any other, or nowhere, which is said."""
    path = scorer.name
    if arpa.first_bytes(path, len(kenlm.MAGIC)) != kenlm.MAGIC:
        log.info("An ARPA file cannot store the weights, so they will only be printed.")
        return None
    if scorer.is_ours or files.recorded_kind(path) == SCORER_FILE.name:
        if os.access(path, os.W_OK):
            return path
        log.info("%s is read-only, so the weights will only be printed.", path)
        return None
    copy = str(Path(path).with_suffix(".tuned.scorer"))
    try:
        files.require_writable(copy, "scorer_path", folder=False, kind=SCORER_FILE)
    except UserError:
        log.warning(
            "%s %s, so the weights will only be printed.",
            copy,
            files.why_protected(copy, SCORER_FILE) or "cannot be written",
        )
        return None
    log.info("build_scorer did not make %s, so it stays as it is, and the weights will go into %s.", path, copy)
    return copy


def store(choice: scorer_weights.Choice, path: str, output: str | None) -> str:
    """Write the scorer at `path` to `output`, with the chosen weights. Returns the text to print."""
    name, (alpha, beta) = f"dev {choice.objective.upper()}", choice.new
    figures = (
        f"Greedy: {name} {choice.greedy:.2%}\n"
        f"Before: {name} {choice.before:.2%} with lm_alpha {choice.old[0]:g}, lm_beta {choice.old[1]:g}\n"
        f"After:  {name} {choice.after:.2%} with lm_alpha {alpha:g}, lm_beta {beta:g}\n"
    )
    if choice.new == choice.old:
        return f"{figures}{path} is left as it is."
    if output:
        try:
            store_weights(path, alpha, beta, output)
        except OSError as error:
            log.warning("%s", explain_os_error(error))
        else:
            if output != path:
                return f"{figures}Stored in a copy. Type {command_line('--scorer_path', output)}"
            return f"{figures}Stored in {path}. They apply wherever --lm_alpha and --lm_beta are not given."
    flags = command_line("--scorer_path", path, "--lm_alpha", f"{alpha:g}", "--lm_beta", f"{beta:g}")
    return f"{figures}They are not stored. Type {flags}"


def _dev_only(config: Config) -> tuple[Config, list[Listing]]:
    data, training = with_auto_split(config.data), config.training
    if not data.dev_files:
        if not data.test_files:
            raise UserError("Name the clips to tune the scorer on with --dev_files.")
        log.warning(
            "Tuning on --test_files, as DeepSpeech's lm_optimizer.py did. After this, %s is no test set any more: "
            "its error rates will flatter the model. To keep it one, stop now and pass --dev_files.",
            ", ".join(data.test_files),
        )
        data = dataclasses.replace(
            data, dev_files=data.test_files, limit_dev=data.limit_test, reverse_dev=data.reverse_test
        )
        training = dataclasses.replace(training, dev_batch_size=config.testing.test_batch_size)
    elif data.test_files:
        log.info("The scorer is tuned on --dev_files. --test_files are not read.")
    data = dataclasses.replace(data, train_files=(), metrics_files=(), test_files=())
    return dataclasses.replace(config, data=data, training=training), read_listings(data, config.text)
