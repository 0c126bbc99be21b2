"""What `tune` does with a search space: check everything, run the trials, and sum up."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.config.tune import SEARCH_TRIALS, TuneOptions
from deepspeech_tf.config.yaml_file import RIVALS
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.listing import read_listings
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.tuning import summary, trial_options
from deepspeech_tf.tools.tuning.space import Point, Space, check_with_base, read_space
from deepspeech_tf.tools.tuning.trial_store import (
    CACHE_NAME,
    CLIPS,
    DROPPED_LAYERS,
    SEARCH_FILE,
    TrialStore,
    require_own_folder,
)
from deepspeech_tf.tools.tuning.trials import Budget, Trials

_HYPERBAND_SWEEP = 17  # points
_HYPERBAND_EPOCHS = 9


def search(given: Mapping[str, Any], options: TuneOptions) -> str:
    """`given` holds the options of `train` that the user set. Returns the text to print."""
    config, space = Config.from_checked(given), read_space(options.search_space)
    if not (given.get("checkpoint_dir") or given.get("save_checkpoint_dir")):
        raise UserError("Name a new folder for the search and its trials with --checkpoint_dir.")
    if config.cluster.wanted:
        raise UserError(
            "A search runs each trial as one process, on all of this machine's GPUs. "
            "Leave out --strategy and --local_workers, and add them when you train with best.yaml."
        )
    folder, objective = config.save_dir, options.objective or given.get("best_by", "wer")
    files.require_writable(folder, "checkpoint_dir", folder=True)
    base = _base(config, given, space, objective)
    check_with_base(space, base)
    algorithm = _algorithm(options, space, config)
    identity = {
        "the search space": [
            [each.name, [trial_options.plain({each.name: v})[each.name] for v in each.values], each.is_range, each.log]
            for each in space
        ],
        CLIPS: _clips_digest(base, space),
        "--algorithm": algorithm,
        "--objective": objective,
        **{f"--{name}": value for name, value in trial_options.deciding(base).items() if name != "best_by"},
    }
    require_own_folder(folder)
    cache = folder / f"{CACHE_NAME}.sqlite"
    cache_is_ours = not base.get("feature_cache") and ((folder / SEARCH_FILE).exists() or not cache.exists())
    with CheckpointStore(folder).locked():
        store = TrialStore.open(folder, identity)
        if store.identity.get(DROPPED_LAYERS) == 1:
            base["drop_source_layers"] = 1
        trials = Trials(store, space, base, objective)
        wanted, seed = options.n_trials or SEARCH_TRIALS, config.training.random_seed
        if algorithm == "hyperband":
            _hyperband(trials, wanted, seed)
        else:
            _whole_runs(trials, algorithm, wanted, seed)
        if cache_is_ours:
            cache.unlink(missing_ok=True)
        table, best = summary.table(store, space, objective), store.best(objective)
        if best is None:
            raise UserError(f"No trial got to its end. Put the causes right, and run the command again.\n{table}")
        trials.best_file.write(best)
    if best.results[-1].wer >= 1 and objective != "loss":
        log.warning("Even the best trial gets no word right, so the ranking says little. Raise --epochs.")
    return f"{table}\n\n{summary.conclusion(best, store.folder_of(best), trials.best_file.path, objective)}"


def _base(config: Config, given: Mapping[str, Any], space: Space, objective: str) -> dict[str, Any]:
    """What best.yaml holds besides the searched values."""
    known, searched = options_by_name(Config.sections().values()), [each.name for each in space]
    overridden = [*searched, *(other for pair in RIVALS for name, other in (pair, pair[::-1]) if name in searched)]
    left_out = {"config", "load_checkpoint_dir", "auto_input_dataset", *trial_options.FOLDERS, *overridden}
    base = {name: value for name, value in given.items() if name not in left_out and not known[name].no_effect}
    if config.loads_elsewhere and "load_checkpoint_dir" not in searched:
        base["load_checkpoint_dir"] = str(config.load_dir)
    if config.data.auto_input_dataset:
        data = with_auto_split(config.data)
        base |= {"train_files": data.train_files, "dev_files": data.dev_files, "test_files": data.test_files}
    if not (base.get("train_files") or "train_files" in searched) or not base.get("dev_files"):
        raise UserError("A search trains on --train_files and judges its trials on --dev_files. Give both.")
    if min(next((each.values for each in space if each.name == "epochs"), [config.training.epochs])) < 1:
        raise UserError("A trial needs at least one epoch to be judged by. Raise --epochs.")
    if replaced := [f"--{name}" for name in dict.fromkeys(overridden) if name in given]:
        log.info("The search space takes the place of %s.", ", ".join(replaced))
    if base.get("best_by", objective) != objective:
        log.info("--objective %s takes the place of --best_by %s.", objective, base["best_by"])
    if moved := [f"--{name}" for name in ("summary_dir", "skipped_clips_file") if given.get(name)]:
        log.warning("No effect in a search, where each trial writes to its own folder: %s.", ", ".join(moved))
    kept = ("test_files", "metrics_files", "scorer_path", "scorer_text", "export_dir", "one_shot_infer")
    if later := [f"--{name}" for name in kept if base.get(name)]:
        log.info("Trials only train, and decode the dev set greedily. Kept for best.yaml: %s.", ", ".join(later))
    return {**base, "best_by": objective}


def _clips_digest(base: Mapping[str, Any], space: Space) -> str:
    """Reads the train and dev files, so that a fault in one shows before any trial."""
    choices = next((each.values for each in space if each.name == "train_files"), [base.get("train_files", ())])
    config, digest = Config.from_checked(base), hashlib.sha256()
    for train_files in choices:
        data = dataclasses.replace(config.data, train_files=train_files, test_files=(), metrics_files=())
        for listing in read_listings(data, config.text):
            digest.update(ascii([sample.transcript for sample in listing.samples]).encode())
    return digest.hexdigest()[:16]


def _size(space: Space) -> float:
    return math.prod(each.size for each in space)


def _algorithm(options: TuneOptions, space: Space, config: Config) -> str:
    if options.algorithm != "hyperband":
        return options.algorithm
    for each in space:
        if each.name == "epochs":
            raise UserError(f"{each.place} Hyperband shares out the epochs itself. Give the most as --epochs.")
    if config.counts_hours or any(each.name == "train_hours" for each in space):
        raise UserError("Hyperband shares out a fixed number of epochs, not --train_hours. Give the most as --epochs.")
    if config.training.epochs < _HYPERBAND_EPOCHS:
        raise UserError(
            f"Hyperband first judges a trial after a ninth of --epochs, so it needs at least {_HYPERBAND_EPOCHS}. "
            "Raise them, or use --algorithm random."
        )
    if _size(space) < _HYPERBAND_SWEEP:
        problem = f"The space has only {_size(space)} settings, and Hyperband needs {_HYPERBAND_SWEEP}."
        log.warning("%s It is searched at random, with whole runs.", problem)
        return "random"
    return "hyperband"


def _whole_runs(trials: Trials, algorithm: str, wanted: int, seed: int) -> None:
    from deepspeech_tf.tools.tuning import algorithms

    store, space, bayesian = trials.store, trials.space, algorithm == "bayesian"
    total = max(int(min(wanted, _size(space))), len(store.trials))
    whole = ", which is every setting of the space" if total == _size(space) else ""
    log.info("A %s search of %s%s, in %s.", algorithm, count(total, "trial"), whole, store.folder)
    if bayesian and total <= algorithms.random_start(space) and not whole:
        log.warning("Its first %d trials are random, so raise --n_trials.", algorithms.random_start(space))
    trials.budget = Budget(total, total)
    history: list[tuple[Point, float | None]] = [(t.point, trials.measure(t.point, 1)) for t in store.trials]
    while len(history) < total:
        if (point := algorithms.next_point(space, history, seed, bayesian)) is None:
            log.info("No untried setting could be found, so the search ends here.")
            break
        history.append((point, trials.measure(point, 1)))


def _hyperband(trials: Trials, wanted: int, seed: int) -> None:
    from deepspeech_tf.tools.tuning import algorithms

    sweeps = max(1, round(wanted / _HYPERBAND_SWEEP))
    points, runs, starts = algorithms.hyperband_size(trials.space, sweeps, seed)
    size = f"{count(points, 'trial')} (it goes by sweeps of {_HYPERBAND_SWEEP})"
    log.info("A Hyperband search of %s, for the cost of %.1f whole runs, in %s.", size, runs, trials.store.folder)
    trials.budget = Budget(runs, starts)
    for bracket in algorithms.hyperband(trials.space, sweeps, seed, trials.measure):
        trials.retire(bracket)
