"""What `tune` does without a search space: run the model over the dev set once, and tune the scorer on that."""

import dataclasses

from deepspeech_tf.config.load import Config
from deepspeech_tf.config.tune import TuneOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.listing import Listing, read_listings
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.errors import UserError


def tune_scorer(config: Config, options: TuneOptions) -> str:
    """Returns the account for the user."""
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
    from deepspeech_tf.tools.tuning import scorer_weights

    devices = runtime.start(config.devices)
    spec, weights = sources.load_for_use(config)
    decoder = build_decoder(dataclasses.replace(config.decoding, lm_alpha=None, lm_beta=None), spec.alphabet)
    assert isinstance(decoder, BeamDecoder)
    with out_of_memory_explained():
        evaluator, corpus = job.evaluator_for(config, listings, devices, spec, weights)
        heard = [
            (clips.samples[index].transcript, logits.copy())  # a view would keep its whole padded batch
            for clips in corpus.sets
            for index, logits, _ in evaluator.logits(clips, config.training.dev_batch_size)
        ]
    if unknown := decoder.unknown_words(text for text, _ in heard):
        log.warning(
            "The scorer lacks %s of these transcripts (%s in all), which no weights can get right.",
            *(count(len(unknown), "word"), count(unknown.total(), "use")),
        )
    width = config.decoding.beam_width or scorer_weights.SEARCH_BEAM_WIDTH
    return scorer_weights.store(scorer_weights.choose(heard, decoder, options, width), config.decoding.scorer_path)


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
    return dataclasses.replace(config, data=data, training=training), read_listings(data, config.text.normalize_text)
