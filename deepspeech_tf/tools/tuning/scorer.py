"""What `tune` does without a search space: run the model over the dev set once, and tune the scorer on that."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.scorer import Weights
from deepspeech_tf.config.tune import WEIGHT_TRIALS, TuneOptions
from deepspeech_tf.console import command_line, count, log
from deepspeech_tf.data.manifests.listing import Listing, read_listings
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.decoding import run, run_scorer, spacing, tuning
from deepspeech_tf.decoding.lm import arpa, kenlm
from deepspeech_tf.decoding.lm.scorer import SCORER_FILE, Scorer, Tuning, store_weights
from deepspeech_tf.errors import UserError, explain_os_error


def tune_scorer(config: Config, options: TuneOptions) -> str:
    """Returns the text to print."""
    if options.objective == "loss":
        raise UserError("--objective loss does not depend on the scorer. Use wer or cer.")
    weight_flags = [f"lm_{name}" for name in Weights._fields]
    if typed := [f"--{name}" for name in weight_flags if getattr(config.decoding, name) is not None]:
        log.warning("No effect on tune: %s. From now on leave them out: they beat a scorer's.", ", ".join(typed))
    path = config.decoding.scorer_path or str(run.kept_scorer(config))
    ignored: dict[str, Any] = {**dict.fromkeys(weight_flags), "greedy": False, "hot_words": ""}
    config, listings = _dev_only(config)

    from deepspeech_tf import job
    from deepspeech_tf.checkpoints import sources
    from deepspeech_tf.decoding.beam import BeamDecoder
    from deepspeech_tf.decoding.build import build_decoder
    from deepspeech_tf.devices import runtime
    from deepspeech_tf.devices.memory import out_of_memory_explained

    devices = runtime.start(config.devices)
    spec, weights = sources.load_for_use(config)
    decoder = build_decoder(dataclasses.replace(config.decoding, scorer_path=path, **ignored), spec.alphabet)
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
    if sum(map(spacing.count_words, transcripts)) < tuning.FEW_WORDS:
        log.warning("The dev set is so small that the choice will be a rough one. %d words would do.", tuning.FEW_WORDS)
    log.info(
        "Trying %s of weights on %s.", count(options.n_trials or WEIGHT_TRIALS, "set"), count(len(dev_clips), "clip")
    )
    choice = tuning.choose(dev_clips, decoder, options, config.decoding.beam_width)
    if not choice.helps:
        log.warning("The scorer does no better than greedy decoding here. It needs more text, or a better model.")
    tuned_for = decoder.scorer.tuning
    is_runs_own = bool(tuned_for.checkpoint and output and Path(path) == run.kept_scorer(config))
    if is_runs_own and choice.helps:  # from now on it goes with this checkpoint
        tuned_for = run_scorer.tuning_for(run.fingerprint(spec, weights), dev_clips, decoder, choice)
    account = store(choice, decoder.scorer, output, tuned_for)
    if is_runs_own:
        job.calibrate(Path(path).parent, spec, weights, dev_clips)
    return "\n".join(filter(None, [notice, account]))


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


def store(choice: tuning.Choice, scorer: Scorer, output: str | None, tuned_for: Tuning) -> str:
    """Write the scorer to `output`, with the chosen weights. Returns the text to print."""
    path, names = scorer.name, [f"lm_{name}" for name in Weights._fields[: None if scorer.letters else 2]]
    old, new = (
        [f"{name} {value:g}" for name, value in zip(names, each, strict=False)] for each in (choice.old, choice.new)
    )
    figures = (
        f"Greedy: dev {choice.greedy}\n"
        f"Before: dev {choice.before} with {', '.join(old)}\n"
        f"After:  dev {choice.after} with {', '.join(new)}\n"
    )
    if choice.new == choice.old and tuned_for == scorer.tuning:
        return f"{figures}{path} is left as it is."
    if output:
        try:
            store_weights(path, choice.new, output, tuned_for)
        except OSError as error:
            log.warning("%s", explain_os_error(error))
        else:
            if output != path:
                return f"{figures}Stored in a copy. Type {command_line('--scorer_path', output)}"
            return f"{figures}Stored in {path}. They apply wherever those flags are not given."
    return f"{figures}They are not stored. Type {command_line('--scorer_path', path)} --{' --'.join(new)}"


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
