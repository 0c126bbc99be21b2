"""Where training starts: from the save folder's last checkpoint, from another model, or from scratch.

Nothing here changes a file.
"""

import dataclasses
import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from deepspeech_tf.checkpoints import runlog, sources
from deepspeech_tf.checkpoints.archive import Checkpoint
from deepspeech_tf.checkpoints.original import foreign
from deepspeech_tf.checkpoints.pretrained.source import least_useful_layers, without_top
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.checkpoints.transfer import Transfer
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO, options_by_name
from deepspeech_tf.config.yaml_file import RIVALS, read_yaml
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import typed_alphabet
from deepspeech_tf.data.manifests.listing import Listing, alphabet_from_data, transcripts
from deepspeech_tf.errors import UserError
from deepspeech_tf.training import data_history
from deepspeech_tf.training.progress import Progress, Tally

# Resuming without these would train in quite another way, so it is an error and not a warning.
_METHOD = ("optimizer", "lr_schedule", "train_batch_seconds", "augment", "speed_factors", "best_by", "average_best")


@dataclass
class InitialState:
    spec: ModelSpec
    progress: Progress
    resumed: Checkpoint | None = None
    transfer: Transfer | None = None
    was_finished: bool = False

    @property
    def alphabet_is_fixed(self) -> bool:
        return self.resumed is not None or (self.transfer is not None and not self.transfer.drop)


def initial_state(config: Config, listings: Sequence[Listing]) -> InitialState:
    store, which = CheckpointStore(config.save_dir), config.saving.load_train
    separate = config.loads_elsewhere
    keeps_its_choice = store.paths() and config.transfer.choose_encoder  # its source may be gone, if it is bundled
    if separate and which != "init" and not keeps_its_choice and not sources.holds_model(config.load_dir):
        sources.open_model(config.load_dir, "auto")  # raises, with the fullest description of what is there
    if store.paths():
        last = store.open("last", with_optimizer=True)
        finished = store.finished_with(last)
        # `init` and `best` act when a run begins. They must not act again when it is resumed.
        same_run = not finished and last.progress["command"] == command_id(config)
        if which != "init" or same_run:
            return _resume(config, store, last, separate and which != "init", finished, same_run)
    elif separate and foreign.holds_foreign(config.save_dir):
        log.warning("The model that is already in %s is not ours, and is not loaded.", config.save_dir)
    if which != "init" and (separate or foreign.holds_foreign(config.load_dir)):
        return _from_source(config, listings, separate)
    return _from_scratch(config, listings, separate)


def command_id(config: Config) -> str:
    options = sorted(item for item in config.given.items() if not hasattr(config.general, item[0]))
    return hashlib.sha256(ascii(options).encode()).hexdigest()[:16]


def _new_progress(config: Config) -> Progress:
    return Progress(config.optimizer.learning_rate, config.optimizer.learning_rate, command=command_id(config))


def _from_scratch(config: Config, listings: Sequence[Listing], separate: bool) -> InitialState:
    which = config.saving.load_train
    if config.model.family.is_pretrained:
        raise UserError(
            f"--model {config.model.model} starts from published weights, which also give its sizes. Leave the flag "
            "out, and pass --config pretrained, or --load_checkpoint_dir hf://OWNER/NAME."
        )
    for name, value in vars(config.transfer).items():
        if value:
            why = "--load_train init loads none" if which == "init" else f"{config.load_dir} holds none"
            raise UserError(f"--{name} needs a model to start from, and {why}. See --load_checkpoint_dir.")
    if which in ("best", "last"):
        raise UserError(f"--load_train {which}: {config.load_dir} holds no checkpoint. Leave the flag out.")
    if separate:
        log.warning("With --load_train init, %s is not loaded.", config.load_dir)
    why = "--load_train is init" if which == "init" else f"{config.save_dir} holds no checkpoint"
    log.info("Training from scratch, since %s.", why)
    alphabet = typed_alphabet(config.text) or alphabet_from_data(listings)
    return InitialState(ModelSpec(config.model, config.features, alphabet), _new_progress(config))


def _needs_own_folder(config: Config) -> UserError:
    return UserError(
        "--drop_source_layers would put the new model in the folder of the one it starts from. "
        f"Pass --load_checkpoint_dir {shlex.quote(str(config.load_dir))} and a new --save_checkpoint_dir."
    )


def _from_source(config: Config, listings: Sequence[Listing], separate: bool) -> InitialState:
    options, path = config.transfer, config.load_dir
    if options.drop_source_layers and not separate:
        raise _needs_own_folder(config)
    if options.keep_shared_labels and not options.drop_source_layers:
        raise UserError("--keep_shared_labels starts a new output layer. Add --drop_source_layers 1.")
    model = sources.open_model(path, config.saving.load_train, config.checkpoints.source_language)
    shared_with, drop = None, options.drop_source_layers
    has_output = model.base is None or model.alphabet is not None
    if not has_output:
        if options.keep_shared_labels:
            raise UserError(f"--keep_shared_labels needs a recogniser, and {model.description} has no output layer.")
        alphabet = typed_alphabet(config.text) or alphabet_from_data(listings)
    elif not drop:
        alphabet = sources.same_alphabet(model, path, config)
    else:
        typed = typed_alphabet(config.text)
        needs_own = options.keep_shared_labels or typed is None or drop == AUTO
        own = sources.source_alphabet(model, path, config, None) if needs_own else None
        if typed is None and own is not None and not any(own.spell(t)[1] for t in transcripts(listings, own.labels)):
            log.info("No alphabet was given. The source's covers the data, so it is kept.")
            typed = own
        alphabet = typed or alphabet_from_data(listings)
        if drop == AUTO:
            drop = 0 if alphabet == own else 1
            if not drop:
                log.info("The alphabet is the source's, so the output layer is kept.")
        if options.keep_shared_labels and drop:
            if own is None:
                raise sources.unknown_alphabet(model)
            if drop > 1:
                log.warning("--keep_shared_labels helps little here: the layer that fed those columns is fresh.")
            shared_with = own
    fresh_layers = drop
    if model.base and (drop or not has_output):
        if options.drop_source_layers == AUTO:
            drop = least_useful_layers(model)
        source = without_top(model, drop, config.given.get("head"))
        fresh_layers = 1 if source.settings["head"] == "linear" or "head/norm/gamma" in source.weights else 2
        if shared_with and (drop > 1 or fresh_layers > 1):
            raise UserError("--keep_shared_labels needs the layers that fed those columns. Drop only 1 layer.")
        model = dataclasses.replace(source, weights=model.weights) if shared_with else source
    spec = sources.spec_of(model, config, alphabet)
    held_out = [listing for listing in listings if listing.role != "train"]
    spec = data_history.completed(spec, path, saying=transcripts(held_out))
    log.info("Starting from %s. The step count, the rate and the optimiser start afresh.", model.description)
    progress = _new_progress(config)
    progress.source, progress.dropped_layers = sources.source_paths(config), drop
    return InitialState(spec, progress, transfer=Transfer(model, fresh_layers, shared_with))


def _resume(
    config: Config, store: CheckpointStore, last: Checkpoint, separate: bool, finished: bool, same_run: bool
) -> InitialState:
    progress = Progress.from_stored(last.progress)
    _check_same_source(config, progress, separate)
    spec = sources.spec_of(last.model, config, sources.same_alphabet(last.model, store.folder, config))
    spec = data_history.completed(spec, store.folder)
    check_same_method(config.for_model(spec.model, spec.features), store)
    if finished:
        progress.run_start_epoch = progress.epoch
        if progress.stopped_early:
            progress.stopped_early, progress.epochs_without_progress = False, 0
        more = "more" if config.counts_hours else f"{config.training.epochs} more"
        log.info(
            "The run in %s has finished, after %s. Training %s.", store.folder, count(progress.epoch, "epoch"), more
        )
    if config.saving.load_train == "best" and not same_run:
        last = store.open("best", with_optimizer=True)
        progress.tally = Tally()
    batches = progress.tally.batches
    within = f", {batches:,} batches into epoch {progress.epoch + 1}" if batches else ""
    log.info("Resuming from %s%s.", last.model.description, within)
    if progress.dropped_layers and config.transfer.drop_source_layers:
        log.info("Layers were dropped when this run began, and are not dropped again.")
    _choose_rate(config, progress, same_run)
    progress.command = command_id(config)
    return InitialState(spec, progress, resumed=last, was_finished=finished)


def _check_same_source(config: Config, progress: Progress, separate: bool) -> None:
    """Resuming must not quietly take the place of the transfer that the flags ask for."""
    drop = config.transfer.drop_source_layers
    if drop and not separate and not (progress.source if drop == AUTO else progress.dropped_layers):
        raise _needs_own_folder(config)
    if separate and not set(progress.source) & set(sources.source_paths(config)):
        began = f"from {progress.source[0]}" if progress.source else "from scratch"
        flag, wanted = "--load_checkpoint_dir", f"start from {config.load_dir}"
    elif drop not in (0, AUTO, progress.dropped_layers):
        began = f"with {count(progress.dropped_layers, 'layer')} dropped"
        flag, wanted = "--drop_source_layers", f"drop {drop}"
    else:
        return
    raise UserError(
        f"{config.save_dir} holds a run that began {began}. To resume it, leave out {flag}. "
        f"To {wanted}, use a new --save_checkpoint_dir."
    )


def check_same_method(config: Config, store: CheckpointStore) -> None:
    """A checkpoint remembers the network but not how it is trained, so a forgotten --config must not pass unseen."""
    path, known = runlog.path_of(store.folder, runlog.CONFIG_FILE), options_by_name(Config.sections().values())
    try:
        before = read_yaml(path, known) if path.is_file() else {}
    except UserError as error:
        log.warning("This command cannot be compared with the run's last one. %s", error)
        return
    given = {*config.given, *(rival for name, rival in RIVALS if name in config.given)}
    lost = [name for name in _METHOD if name not in given and before.get(name) not in (None, known[name].default)]
    if lost and config.training.epochs:
        raise UserError(
            f"The run in {store.folder} was trained with --{', --'.join(lost)}, which this command lacks. "
            f"Add its recipe again, or --config {shlex.quote(str(path))}, or give those flags new values."
        )
    now = {
        **vars(config.optimizer),
        **vars(config.dropout),
        **{name: getattr(config.training, name) for name in ("train_batch_size", "gradient_accumulation")},
        "trim_silence": config.data.trim_silence,
        **{name: getattr(config.text, name) for name in ("normalize_text", "keep_characters", "merge_characters")},
    }
    changes = [
        f"--{name} from {before[name]} to {value}"
        for name, value in now.items()
        if name not in (*given, "learning_rate", "force_initialize_learning_rate") and before.get(name, value) != value
    ]
    if changes and config.training.epochs:
        log.warning("This command lacks flags that the run was trained with. That changes %s.", ", ".join(changes))


def _choose_rate(config: Config, progress: Progress, same_run: bool) -> None:
    typed = config.given.get("learning_rate", progress.initial_learning_rate)
    forced = config.optimizer.force_initialize_learning_rate and not same_run
    if forced or typed != progress.initial_learning_rate:
        rate = config.optimizer.learning_rate
        log.info("--learning_rate %g replaces the stored rate of %g.", rate, progress.learning_rate)
        progress.learning_rate = progress.initial_learning_rate = rate
    else:
        log.info("Keeping the stored learning rate of %g.", progress.learning_rate)
