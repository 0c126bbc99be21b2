"""`audit`: the clips of a corpus, ranked by how likely their transcripts are wrong."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from deepspeech_tf import console, files
from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.audit import AuditOptions
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.models import DropoutOptions, ModelOptions
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.config.training import OptimizerOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.errors import UserError

if TYPE_CHECKING:
    from deepspeech_tf.config.load import Config

_TABLE, _PAGE = files.Kind("audit table"), files.Kind("audit page")
_FROM_THE_RUN = {
    *options_by_name([OptimizerOptions, DropoutOptions]),
    *("normalize_text", "keep_characters", "merge_characters", "trim_silence", "train_batch_seconds"),
    *("augment", "encoded_stretch"),
    *("precision", "automatic_mixed_precision"),  # the encoder's cache depends on them
}
_USELESS_CER = 0.5


def _config(invocation: Invocation) -> "Config":
    """The run's own settings wherever no flag differs, so that the folds read the text and train as it did."""
    from deepspeech_tf.checkpoints import runlog
    from deepspeech_tf.config.load import Config
    from deepspeech_tf.config.yaml_file import read_yaml

    source = invocation.config().load_dir
    path = runlog.path_of(source.parent if source.is_file() else source, runlog.CONFIG_FILE)
    stored = read_yaml(path, options_by_name(Config.sections().values())) if path.is_file() else {}
    names = {*_FROM_THE_RUN, "feature_cache"} if Path(stored.get("feature_cache", "")).is_dir() else _FROM_THE_RUN
    inherited = {name: stored[name] for name in names if name in stored and name not in invocation.given}
    console.set_recipe_flags(inherited)
    return Config.from_checked(inherited | invocation.given)


def _audit(invocation: Invocation) -> None:
    from deepspeech_tf.checkpoints import sources
    from deepspeech_tf.data.manifests.listing import read_listings
    from deepspeech_tf.tools.audit import output, suspects

    config, options = _config(invocation), invocation.section(AuditOptions)
    if not config.data.train_files:
        raise UserError("Name the clips to audit with --train_files, and the model with --checkpoint_dir.")
    table = Path(options.output)
    files.require_writable(table, "output", folder=False, kind=_TABLE)
    page = table.with_suffix(".html") if options.page_clips and not files.is_stream(table) else None
    if table.suffix.lower() == ".html":
        raise UserError(f"--output names the CSV, and the page is written beside it. Pass {table.with_suffix('.csv')}.")
    if page:
        files.require_writable(page, "output", folder=False, kind=_PAGE)
    [listing] = read_listings(config.data, config.text)
    spec, weights = sources.load_for_use(config)
    clips, unusable = suspects.usable_clips(listing, spec)

    from deepspeech_tf.devices import memory, runtime
    from deepspeech_tf.tools.audit.held_out import held_out_logits
    from deepspeech_tf.training import data_history

    devices, spec = runtime.start(config.devices, one_device=True), data_history.completed(spec, config.load_dir)
    with memory.out_of_memory_explained(advice="while auditing. Try --device cpu"):
        judged = suspects.ranked(clips, held_out_logits(config, options, devices, spec, weights, clips), spec)
    cer, warning = suspects.error_rate(judged), ""
    if cer > _USELESS_CER:
        warning = (
            f"What is heard differs from the transcripts in {cer:.0%} of the letters, so the ranking says little. "
            "Either the model is too weak for these clips, or most rows have the wrong text."
        )
        log.warning("%s", warning)
    files.write_text(table, output.table([*unusable, *judged], listing.samples, table), _TABLE)
    if page:
        files.write_text(page, output.page(unusable, judged, options.page_clips, warning), _PAGE)
    log.info("Judged %s, at a CER of %.1f%%.", count(len(judged), "clip"), 100 * cer)
    if skipped := Counter(each.reason for each in unusable):
        tally = ", ".join(f"{reason} ({number:,})" for reason, number in skipped.most_common())
        log.warning("Training cannot use %s, which head the list: %s.", count(len(unusable), "clip"), tally)
    log.info("Wrote %s.%s", table, f" To listen to the most doubtful clips, open {page}." if page else "")


COMMAND = Command(
    "audit",
    "Rank the clips of --train_files by how likely their transcripts are wrong.",
    [
        AuditOptions, CheckpointOptions, DataOptions, TextOptions,
        DeviceOptions, OptimizerOptions, FeatureOptions, ModelOptions,
    ],
    _audit,
    unused=(
        *(options_by_name([DataOptions]).keys() - {"train_files", "feature_cache", "trim_silence"}),
        *(options_by_name([OptimizerOptions]).keys() - {"learning_rate"}),
        "cpu_replicas",
    ),
    takes_train_flags=True,
)  # fmt: skip
