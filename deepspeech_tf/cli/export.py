"""`export`: a checkpoint as a folder that runs by itself."""

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.checkpoints import CheckpointOptions
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import options_of
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError


def _export(invocation: Invocation) -> None:
    config = invocation.config()
    options, scorer_path = config.export, config.decoding.scorer_path
    if not options.export_dir:
        raise UserError("Name the folder to export into with --export_dir, and the model with --checkpoint_dir.")
    if scorer_path and not (options.export_onnx or options.export_zip):
        log.warning("--scorer_path has no effect without --export_zip: clients load the scorer by itself.")
    if config.data.dev_files and not options.export_onnx:
        log.warning("--dev_files has no effect with --export_onnx false.")

    from deepspeech_tf.checkpoints.sources import load_for_use
    from deepspeech_tf.decoding.build import build_decoder
    from deepspeech_tf.devices import runtime
    from deepspeech_tf.export.plan import check_export, check_source_survives
    from deepspeech_tf.export.write import export_run

    check_source_survives(options, config.load_dir)
    spec, weights = load_for_use(config)
    runtime.start(DeviceOptions(device="cpu"))  # leaves a GPU to the training that may be using it
    check_export(options, spec, scorer_path)
    if options.export_onnx or options.export_zip:
        build_decoder(config.decoding, spec.alphabet)  # refuses a scorer that is damaged, or of another alphabet
    for path in export_run(config, spec, weights):
        print(path)


COMMAND = Command(
    "export",
    "Write a checkpoint as a folder that transcribe and sherpa-onnx run, and as a .tflite and a SavedModel.\n"
    "Its 8-bit weights are judged on --dev_files, by default the run's own.",
    [ExportOptions, CheckpointOptions, DecodingOptions, DataOptions, TextOptions, FeatureOptions, ModelOptions],
    _export,
    unused=(
        *(each.name for each in options_of(DataOptions) if each.name != "dev_files"),
        *(each.name for each in options_of(DecodingOptions) if each.name not in ("scorer_path", "greedy")),
    ),
    takes_train_flags=True,
)
