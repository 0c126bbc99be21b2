"""`evaluate`: WER, CER and loss of a model, or a comparison of two."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepspeech_tf.cli.run import Command, Invocation, show_result
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.compare import CompareOptions
from deepspeech_tf.config.data import SELF_TRAINING_FLAGS, DataOptions, TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.inference import DecodingOptions, TestOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

if TYPE_CHECKING:
    from deepspeech_tf.inference.comparison import Results
    from deepspeech_tf.inference.scoring import Evaluation

_MODEL_FLAGS = ("load_checkpoint_dir", "checkpoint_dir", "save_checkpoint_dir")


def _evaluate(invocation: Invocation) -> None:
    if invocation.section(CompareOptions).compare:
        _compare(invocation)
    elif invocation.given.get("test_files"):
        _test(invocation, show_result)
    else:
        raise UserError("Name the clips to test on with --test_files, and the model with --checkpoint_dir.")


def _test(invocation: Invocation, show: Callable[[str], None]) -> list["Evaluation"]:
    from deepspeech_tf import preflight
    from deepspeech_tf.checkpoints.sources import export_for_use
    from deepspeech_tf.inference.loading import evaluate_export

    config, listings = preflight.check(invocation.config())
    if export := export_for_use(config):
        return evaluate_export(export, config, listings, show)
    from deepspeech_tf import job

    return job.run(config, listings, show)


def _compare(invocation: Invocation) -> None:
    from deepspeech_tf.inference import comparison

    given = dict(invocation.given)
    names = list(given.pop("compare"))
    if any(given.get(flag) for flag in _MODEL_FLAGS):
        names.insert(0, str(invocation.config().load_dir))
    if len(names) != 2:
        raise UserError(
            f"A comparison takes two runs or stored results, and got {len(names)}: {', '.join(names)}. "
            "Write --compare A B, or --checkpoint_dir A --compare B."
        )
    results = {name: comparison.read_results(name) for name in names if comparison.is_results_file(name)}
    runs = [name for name in names if name not in results]
    _check_runs(runs, given)
    for run in runs:
        results[run] = _tested(run, given)
    print(comparison.compare(results[names[0]], results[names[1]]))


def _check_runs(runs: list[str], given: dict[str, Any]) -> None:
    """Before the first is tested, which may take long."""
    for run in runs:
        if not Path(run).exists() and not run.startswith("hf:"):
            raise UserError(f"{run} does not exist. Name a run's folder, a model file, or a --test_output_file.")
    if runs and not given.get("test_files"):
        raise UserError(f"Name the clips to test {runs[0]} on with --test_files.")
    if len(runs) == 2 and given.get("test_output_file"):
        raise UserError(
            "--test_output_file holds the results of one run. Evaluate each run into a file of its own, "
            "and --compare the two files."
        )
    if not runs and (idle := [f"--{flag}" for flag in ("test_files", "test_output_file") if given.get(flag)]):
        log.warning("No effect, since both results are stored ones: %s.", ", ".join(idle))


def _tested(run: str, given: dict[str, Any]) -> "Results":
    from deepspeech_tf.inference.comparison import Results

    others = {flag: value for flag, value in given.items() if flag not in _MODEL_FLAGS}
    invocation = Invocation({"report_count": 0, **others, "checkpoint_dir": run}, [])
    return Results(run, _test(invocation, lambda report: print(f"{run}:\n{report}\n", flush=True)))


COMMAND = Command(
    "evaluate",
    "WER, CER and loss of a checkpoint or an export on --test_files, with intervals; or whether two differ.",
    [
        CheckpointOptions, DataOptions, TestOptions, CompareOptions, DecodingOptions,
        TextOptions, DeviceOptions, FeatureOptions, ModelOptions,
    ],
    _evaluate,
    unused=(
        "train_files", "dev_files", "metrics_files", "auto_input_dataset",
        "limit_train", "limit_dev", "reverse_train", "reverse_dev", "scorer_text", *SELF_TRAINING_FLAGS,
    ),
    takes_train_flags=True,
)  # fmt: skip
