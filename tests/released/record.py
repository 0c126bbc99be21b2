"""Records what a release promises, for test_compatibility.py. Run it with the product that is to be released.

    python tests/released/record.py interface                 # adds to interface.json, and never takes away
    python tests/released/record.py run NAME [train flags]    # stores a run that was stopped within its second epoch

What is recorded once is never made again.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.parents[1])]

from corpora import events, make_csv  # noqa: E402
from deepspeech_tf import api, files  # noqa: E402
from deepspeech_tf.cli import main  # noqa: E402
from deepspeech_tf.config.option import options_by_name  # noqa: E402
from deepspeech_tf.errors import Interrupted  # noqa: E402


def interface():
    """A sorted list of promises, each a line of text."""
    from deepspeech_tf.inference.transcription import Stream, Transcriber
    from deepspeech_tf.tools.doctor.finding import Finding
    from deepspeech_tf.tools.doctor.probes.trials import AllReduce, Trial
    from deepspeech_tf.tools.speed.figures import Figures, GpuFigures, Projection

    promises = set()
    for name in main.COMMANDS:
        for flag, option in options_by_name(main.command(name).all_sections).items():
            owner = "train" if flag in options_by_name(main.command("train").all_sections) else name
            if owner == "train" and name != "train" and main.command(name).takes_train_flags:
                continue
            promises.add(f"flag {name} --{flag}: {option.kind.__name__}")
            promises |= {f"flag {name} --{flag} {choice}" for choice in option.choices}
    methods = (Transcriber.transcribe, Transcriber.stream, Stream.feed, Stream.partial, Stream.finish)
    printed = dict.fromkeys((Figures, GpuFigures, Projection), "speed JSON")
    printed |= dict.fromkeys((Finding, Trial, AllReduce), "doctor JSON")
    for each in (*(getattr(api, name) for name in api.__all__), *methods, *printed):
        label = f"{printed.get(each, 'api')} {each.__qualname__}"
        promises.add(label)
        if inspect.isfunction(each):
            for place, parameter in enumerate(inspect.signature(each).parameters.values()):
                where = place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "by name"
                promises.add(f"{label}({parameter.name}: {where})")
        elif dataclasses.is_dataclass(each):
            names = [field.name for field in dataclasses.fields(each)] + list(vars(each))
            promises |= {f"{label}.{name}" for name in names if not name.startswith("_")}
    return sorted(promises)


def write_corpus():
    """Into the current folder. Returns the flags that name it."""
    train, dev = make_csv(Path("corpus/train.csv"), 8), make_csv(Path("corpus/dev.csv"), 3, start=8)
    return ["--train_files", str(train), "--dev_files", str(dev), "--test_files", str(dev), "--checkpoint_dir", "run"]


def record_run(name, flags):
    from deepspeech_tf.training.step import TrainStep

    flags = [*flags, "--epochs", "3", "--train_batch_size", "2", "--dropout_rate", "0", "--max_to_keep", "1"]
    command, call = ["train", *write_corpus(), *flags, "--summary_dir", "summaries"], TrainStep.__call__

    def stop_in_epoch_2(step, batch, number, *more, **named):
        if number == 6:
            raise Interrupted(signal.SIGTERM, "Stopped.")
        return call(step, batch, number, *more, **named)

    with mock.patch.object(TrainStep, "__call__", stop_in_epoch_2), mock.patch("signal.raise_signal"):
        main.main(command)
    scorer = ["--text", "corpus/train.csv", "--alphabet_config_path", "run/alphabet.txt", "--output", "run/lm.scorer"]
    main.main(["build_scorer", *scorer])
    main.main(["bundle", "--checkpoint_dir", "run"])
    shutil.copytree("run", HERE / name / "run", ignore=shutil.ignore_patterns(".lock", "*.sqlite*"))
    for path in (HERE / name / "run").glob("*.[yj]*l"):  # no path of the machine that made it
        with files.overwrite(path) as file:
            file.write(path.read_text().replace(f"{os.getcwd()}/", "").encode())
    clips = api.evaluate("run", "corpus/dev.csv", scorer_path="run/lm.scorer", beam_width=8)[0].clips
    main.main(command)
    expected = {
        "flags": flags,
        "best": {Path(clip.wav_filename).name: [clip.res, clip.loss] for clip in clips},
        "train_losses": [epoch["train_loss"] for epoch in events(Path("run"))],
        "keys": {event: sorted(events(Path("run"), event)[-1]) for event in ("start", "epoch", "stop", "test")},
    }
    (HERE / name / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "interface":
        path = HERE / "interface.json"
        earlier = json.loads(path.read_text()) if path.exists() else []
        path.write_text(json.dumps(sorted({*earlier, *interface()}), indent=0) + "\n")
    else:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            record_run(sys.argv[2], sys.argv[3:])
