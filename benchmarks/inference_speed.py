"""Times `evaluate` against Coqui STT 1.4's, and `transcribe` against its `stt` client, with one model on the CPU.

    python benchmarks/inference_speed.py AN4_FOLDER --python37 /path/to/python3.7 [--only evaluate|transcribe]

Coqui writes a model after one step of training, which is then converted and exported by this project. Its text is
nonsense, which is the slowest case for a beam search, so the beam is narrow and the times are mostly the network's.
The models stay under --work for the next run, and take about a gigabyte.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import peers
from commands import Race, print_races, timed
from deepspeech_tf.errors import UserError
from peers import BATCH_SIZE, SAMPLE_RATE
from runs import as_flags, script

BEAM_WIDTH = 8


def _coqui(python: str, module: str, folder: Path, arguments: argparse.Namespace, **flags: object) -> list[object]:
    flags |= {"checkpoint_dir": folder / "coqui", "show_progressbar": "false", **_network(arguments)}
    return [python, "-m", f"coqui_stt_training.{module}", *as_flags(**flags)]


def _network(arguments: argparse.Namespace) -> dict[str, object]:
    return {"n_hidden": arguments.n_hidden, "alphabet_config_path": arguments.corpus.resolve() / "alphabet.txt"}


def _ours(command: str, **flags: object) -> list[str]:
    return script(command, *as_flags(device="cpu", **flags))


def make_models(arguments: argparse.Namespace, coqui_python: str, folder: Path, clip: peers.Clip) -> None:
    """One model as Coqui's checkpoint, as ours, and as an export with its .tflite."""
    csv = peers.write_clips(folder / "train.csv", [clip])
    if not (folder / "coqui" / "checkpoint").exists():
        timed(_coqui(coqui_python, "train", folder, arguments, train_files=csv, epochs=1, skip_batch_test="true"))
    if not (folder / "export" / "model.onnx").exists():
        folders = {"load_checkpoint_dir": folder / "coqui", "save_checkpoint_dir": folder / "ours"}
        export = {"export_dir": folder / "export", "export_savedmodel": "false"}
        timed(_ours("train", train_files=csv, epochs=0, **folders, **export, **_network(arguments)))


def races(arguments: argparse.Namespace, coqui_python: str, folder: Path, clips: list[peers.Clip]) -> dict[str, Race]:
    scratch, found = clips[0].path.parent, {}
    models = {"our checkpoint": folder / "ours", "our export": folder / "export"}
    if arguments.only != "transcribe":
        tested = peers.whole_batches(clips, arguments.batches)
        test = {"test_files": peers.write_clips(scratch / "test.csv", tested), "test_batch_size": BATCH_SIZE}
        found[f"`evaluate`, {sum(clip.duration_s for clip in tested):.0f} s in {len(tested)} clips"] = {
            "Coqui STT": _coqui(coqui_python, "evaluate", folder, arguments, export_beam_width=BEAM_WIDTH, **test),
            **{
                name: _ours("evaluate", checkpoint_dir=model, beam_width=BEAM_WIDTH, **test)
                for name, model in models.items()
            },
        }
    if arguments.only != "evaluate":
        speech = np.concatenate([soundfile.read(clip.path, dtype="int16")[0] for clip in clips[::-1][:40]])
        for seconds in arguments.file_seconds:
            soundfile.write(file := scratch / f"file-{seconds}.wav", speech[: seconds * SAMPLE_RATE], SAMPLE_RATE)
            client = as_flags(model=folder / "export" / "output_graph.tflite", audio=file, beam_width=BEAM_WIDTH)
            found[f"one file of {seconds} s"] = {
                "the `stt` client": [coqui_python, "-m", "stt.client", *client],
                "our export": [*_ours("transcribe", checkpoint_dir=folder / "export", beam_width=BEAM_WIDTH), file],
            }
    return found


def run_benchmark(arguments: argparse.Namespace) -> None:
    if min(arguments.rounds, arguments.batches, *arguments.file_seconds) < 1:
        raise UserError("--rounds, --batches and --file_seconds must be 1 or more.")
    folder = arguments.work.resolve() / f"inference_speed-{arguments.n_hidden}"
    coqui_python = peers.python_with("coqui", arguments.coqui_python, arguments.python37, folder.parent)
    setup = peers.describe_setup({"coqui": coqui_python})
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        clips = peers.convert_to_wav(arguments.corpus.resolve(), Path(scratch) / "clips")
        make_models(arguments, coqui_python, folder, clips[0])
        for model in ("export",) if arguments.only == "transcribe" else ("ours",):  # compiles the kernels
            timed([*_ours("transcribe", checkpoint_dir=folder / model, beam_width=BEAM_WIDTH), clips[0].path])
        print_races(races(arguments, coqui_python, folder, clips), arguments.rounds)
    print("", *(f"- {name}: {value}" for name, value in setup.items()), sep="\n")
    print(f"- Width {arguments.n_hidden}, beam {BEAM_WIDTH}, no scorer. Exports run in 8 bits, checkpoints in float32.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    peers.add_arguments(parser)
    parser.add_argument("--n_hidden", type=int, default=2048)
    parser.add_argument("--batches", type=int, default=6, help=f"of {BATCH_SIZE} clips, for evaluate")
    parser.add_argument("--file_seconds", type=int, nargs="+", default=[5, 30], help="for transcribe")
    parser.add_argument("--only", choices=("evaluate", "transcribe"))
    parser.add_argument("--rounds", type=int, default=2)
    peers.run(run_benchmark, parser)


if __name__ == "__main__":
    main()
