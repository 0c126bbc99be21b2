"""Times `evaluate` against Coqui STT 1.4's, and `transcribe` against its `stt` client, with one model on the CPU.

    python benchmarks/inference_speed.py AN4_FOLDER --python37 /path/to/python3.7

Coqui writes a model after one step of training, which is then converted and exported by this project. Its text is
nonsense, which is the slowest case for a beam search, so the beam is narrow and the times are mostly the network's.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import peers
from deepspeech_tf import files
from deepspeech_tf.errors import UserError
from peers import BATCH_SIZE, ROOT, SAMPLE_RATE, with_spread
from runs import as_flags, script

BEAM_WIDTH = 8
# As the `stt` client does, it times one file after the model has loaded. A shorter one has run before it.
LOADED = """
import sys, time
from deepspeech_tf import api
model = api.load_model(sys.argv[1], beam_width=int(sys.argv[2]), device="cpu")
model.transcribe(sys.argv[3])
started = time.perf_counter()
model.transcribe(sys.argv[4])
print(f"Inference took {time.perf_counter() - started:.3f}s")
"""

Times = dict[str, dict[str, list[float]]]  # by work, then by tool


class Measured(NamedTuple):
    output: str
    wall_seconds: float


def run(command: Sequence[object], log: Path) -> Measured:
    variables = {**os.environ, **peers.NO_GPU, "PYTHONPATH": str(ROOT)}
    with log.open("wb") as file:
        started = time.monotonic()
        code = subprocess.run([*map(str, command)], stdout=file, stderr=subprocess.STDOUT, env=variables).returncode
        seconds = time.monotonic() - started
    if code:
        raise UserError(f"A command failed with exit code {code}. See {log}.")
    return Measured(log.read_text(encoding="utf-8", errors="replace"), seconds)


def inference_seconds(measured: Measured) -> float:
    return float(re.findall(r"Inference took ([\d.]+)s", measured.output)[-1])


def compare(arguments: argparse.Namespace, coqui_python: str, folder: Path) -> Times:
    corpus, state = arguments.corpus.resolve(), folder / "state"
    clips = peers.convert_to_wav(corpus, state)
    tested = peers.whole_batches(clips, arguments.batches)
    speech = np.concatenate([soundfile.read(clip.path, dtype="int16")[0] for clip in clips[::-1][:40]])
    speech = speech[: arguments.file_seconds * SAMPLE_RATE]
    soundfile.write(state / "file.wav", speech, SAMPLE_RATE)

    def ours(command: str, **flags: object) -> list[str]:
        return script(command, *as_flags(device="cpu", **flags))

    network = {"n_hidden": arguments.n_hidden, "alphabet_config_path": corpus / "alphabet.txt"}

    def coqui(module: str, **flags: object) -> list[object]:
        flags = {"checkpoint_dir": state / "coqui", "show_progressbar": "false", **network, **flags}
        return [coqui_python, "-m", f"coqui_stt_training.{module}", *as_flags(**flags)]

    one_clip = peers.write_clips(state / "train.csv", clips[:1])
    run(coqui("train", train_files=one_clip, epochs=1, skip_batch_test="true"), folder / "train.log")
    folders = {"load_checkpoint_dir": state / "coqui", "save_checkpoint_dir": state / "ours"}
    export = {"export_dir": state / "export", "export_savedmodel": "false"}
    run(ours("train", train_files=one_clip, epochs=0, **folders, **export, **network), folder / "convert.log")

    test = {"test_files": peers.write_clips(state / "test.csv", tested), "test_batch_size": BATCH_SIZE}
    beam = {"checkpoint_dir": state / "ours", "beam_width": BEAM_WIDTH}
    client = as_flags(model=state / "export" / "output_graph.tflite", audio=state / "file.wav", beam_width=BEAM_WIDTH)
    loaded = [sys.executable, "-c", LOADED, state / "ours", BEAM_WIDTH, clips[0].path, state / "file.wav"]
    evaluate = f"`evaluate`, {sum(clip.duration_s for clip in tested):.0f} s in {len(tested)} clips"
    whole, after = (
        f"one file of {len(speech) / SAMPLE_RATE:.0f} s, {each}" for each in ("whole command", "model loaded")
    )
    times: Times = {work: {"ours": [], "coqui": []} for work in (evaluate, whole, after)}
    run([*ours("transcribe", **beam), clips[0].path], folder / "compile.log")  # a first run compiles the kernels
    for number in range(arguments.rounds):
        print(f"Round {number + 1} of {arguments.rounds}; the logs are in {folder}", file=sys.stderr)
        log = folder / "latest.log"
        times[evaluate]["ours"].append(run(ours("evaluate", **test, **beam), log).wall_seconds)
        times[evaluate]["coqui"].append(run(coqui("evaluate", **test, export_beam_width=BEAM_WIDTH), log).wall_seconds)
        times[whole]["ours"].append(run([*ours("transcribe", **beam), state / "file.wav"], log).wall_seconds)
        measured = run([coqui_python, "-m", "stt.client", *client], log)
        times[whole]["coqui"].append(measured.wall_seconds)
        times[after]["coqui"].append(inference_seconds(measured))
        times[after]["ours"].append(inference_seconds(run(loaded, log)))
    return times


def run_benchmark(arguments: argparse.Namespace) -> None:
    if min(arguments.rounds, arguments.batches, arguments.file_seconds) < 1:
        raise UserError("--rounds, --batches and --file_seconds must be 1 or more.")
    work = arguments.work.resolve()
    coqui_python = peers.python_with("coqui", arguments.coqui_python, arguments.python37, work)
    setup = peers.describe_setup({"coqui": coqui_python})
    folder = work / time.strftime("inference_speed-%Y%m%d-%H%M%S")
    try:
        times = compare(arguments, coqui_python, folder)
    finally:
        shutil.rmtree(folder / "state", ignore_errors=True)  # gigabytes at width 2048
    record = {"version": 1, "setup": setup, "n_hidden": arguments.n_hidden, "seconds": times}
    files.write_text(folder / "results.json", json.dumps(record, indent=1) + "\n")
    print("| Seconds for | deepspeech-tf | Coqui STT 1.4 | Times as fast |\n|---|---:|---:|---:|")
    for work_done, tools in times.items():
        ratios = [theirs / own for own, theirs in zip(tools["ours"], tools["coqui"], strict=True)]
        print("|", " | ".join([work_done, *(with_spread(each, ".2f") for each in (*tools.values(), ratios))]), "|")
    print("", *(f"- {name}: {value}" for name, value in setup.items()), sep="\n")
    print(f"- Width {arguments.n_hidden}, beam {BEAM_WIDTH}, no scorer. The client runs int8, the rest float32.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    peers.add_arguments(parser)
    parser.add_argument("--n_hidden", type=int, default=2048)
    parser.add_argument("--batches", type=int, default=6, help=f"of {BATCH_SIZE} clips, for evaluate")
    parser.add_argument("--file_seconds", type=int, default=30, help="for transcribe")
    parser.add_argument("--rounds", type=int, default=2)
    try:
        run_benchmark(parser.parse_args())
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
