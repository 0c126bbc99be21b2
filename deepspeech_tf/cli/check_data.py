"""`check_data`: all that is wrong with a corpus, without loading TensorFlow."""

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.data import SELF_TRAINING_FLAGS, DataOptions, TextOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

_NETWORK_SIZES = options_by_name([ModelOptions]).keys() - {"model", "stride"}


def _check_data(invocation: Invocation) -> None:
    from deepspeech_tf.data.alphabet import typed_alphabet
    from deepspeech_tf.data.manifests import leaks
    from deepspeech_tf.data.manifests.check import check_corpus, describe_set
    from deepspeech_tf.data.manifests.listing import alphabet_from_data, read_listings
    from deepspeech_tf.data.manifests.split import with_auto_split

    config = invocation.config()
    data = with_auto_split(config.data)
    listings = read_listings(data, config.text)
    if not listings:
        raise UserError("Name the files to check with --train_files, --dev_files or --test_files.")
    alphabet = typed_alphabet(config.text) or alphabet_from_data(listings)
    stride = config.model.family.output_stride
    log.info(
        "Checking for --model %s, with %g ms a label.", config.model.model, stride * config.features.extractor.step_ms
    )
    corpus = check_corpus(listings, alphabet, config.features, data, family=config.model.family)
    if train := corpus.with_role("train"):
        corpus = leaks.leave_out(corpus, leaks.find(corpus, leaks.TrainingData().extended(train[0])))
    for clips in corpus.sets:
        print(describe_set(clips))


COMMAND = Command(
    "check_data",
    "Report all that is wrong with a corpus, as `train` would before step 1.",
    [DataOptions, TextOptions, FeatureOptions, ModelOptions],
    _check_data,
    unused=("feature_cache", "trim_silence", *_NETWORK_SIZES, *SELF_TRAINING_FLAGS),
    takes_train_flags=True,
)
