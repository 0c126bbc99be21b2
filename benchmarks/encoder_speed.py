"""Encodes speech, and fine-tunes encoders, with this project and with Transformers on PyTorch, and compares speed.

    python benchmarks/encoder_speed.py mdw_mboshi --chart docs/speed.svg

The contenders take turns on the CPU, a batch each. The batches are those of the corpus sorted by length, spread from
short clips to long ones, so each has a new shape. Encoding runs from samples in memory to the head's input. A step of
fine-tuning is forward, CTC, backward and AdamW, from stored outputs of the front end. The limit is the work's products,
without padding, at the rate of one large matrix product. The encoders must be downloaded already.
The first row takes 12 GB of memory, since it holds w2v-BERT in seven forms.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import peers
from contenders import turns
from deepspeech_tf import files
from deepspeech_tf.data.alphabet import build_alphabet
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.devices.machine import cpu_has_bfloat16
from speed_chart import draw_chart, in_order, name_of
from train_speed import Process

ENCODED_S, TUNED_S = 24, 18  # of audio in a batch, as in the `pretrained` recipe
MIXED_LAYERS, SAMPLED_CLIPS = 9, 200
BERT, WAV2VEC2 = "facebook/w2v-bert-2.0", "facebook/wav2vec2-base-960h"


class Row(NamedTuple):
    title: str
    model: str
    layers: int
    tuned_in: str = ""


ROWS = {
    "w2v-bert": Row("Encoding: w2v-BERT", BERT, 18),
    "whisper-small": Row("Encoding: whisper-small", "openai/whisper-small", 12),
    "wav2vec2": Row("Encoding: wav2vec2-base", WAV2VEC2, 12),
    **{
        f"tune-{name}{suffix}": Row(f"Fine-tuning: {title}", model, layers, precision)
        for name, title, model, layers in (
            ("w2v-bert", "w2v-BERT", BERT, 3),
            ("whisper-base", "whisper-base", "openai/whisper-base", 6),
            ("wav2vec2", "wav2vec2-base", WAV2VEC2, 12),
        )
        for suffix, precision in (("", "float32"), ("-bfloat16", "bfloat16"))
    },
}

Clip = tuple[np.ndarray, str]


def batches_of(clips: list[Clip], seconds: float, count: int) -> list[list[Clip]]:
    """After an untimed one, on which each contender compiles and takes its memory, as it does once for a corpus."""
    groups = np.cumsum([len(samples) for samples, _ in clips]) // (seconds * peers.SAMPLE_RATE)
    chosen = [int((number + 0.5) * groups[-1] / count) for number in range(count)]
    return [[clips[index] for index in np.flatnonzero(groups == group)] for group in [groups[-1] - 1, *chosen]]


def race(row: Row, clips: list[Clip], python: str, arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    transcripts = [text for _, text in clips]
    row = row._replace(layers=min(arguments.layers or row.layers, row.layers))
    title = f"{row.title}, {row.layers} layers"
    job = {
        "model": row.model,
        "layers": row.layers,
        "tunes": bool(row.tuned_in),
        "precisions": [row.tuned_in] if row.tuned_in else ["float32", "bfloat16", "int8"],
        "mixed_layers": MIXED_LAYERS,
        "transcripts": transcripts,
        "classes": build_alphabet(transcripts).num_classes,
        "cpu_time": arguments.cpu_time,
    }
    if not cpu_has_bfloat16() and not row.tuned_in:
        job["precisions"].remove("bfloat16")
    programs = {"ours": (sys.executable, "our_encoders.py"), "pytorch": (python, "torch_encoders.py")}
    speeds: dict[str, list[float]] = {}
    running, peaks = {}, {}
    with contextlib.ExitStack() as stack:
        for number, batch in enumerate(batches_of(clips, TUNED_S if row.tuned_in else ENCODED_S, arguments.rounds)):
            turns.write_job(folder, {**job, "batch_transcripts": [text for _, text in batch]})
            np.savez(folder / "clips.npz", *(samples for samples, _ in batch))
            audio_s = sum(len(samples) for samples, _ in batch) / peers.SAMPLE_RATE
            for name, (interpreter, program) in programs.items():
                if not number:
                    command = [interpreter, str(peers.ROOT / "benchmarks/contenders" / program), str(folder)]
                    running[name] = stack.enter_context(Process(command, arguments.work / f"encoders-{name}.log"))
                turn = running[name].epoch()
                peaks[f"{name} {row.tuned_in}"] = peers.peak_memory(turn)
                for contender, seconds in turn["each"].items() if number else ():
                    speeds.setdefault(contender, []).append(audio_s / seconds)
    if row.tuned_in:
        return {"title": title, "speeds": speeds, "memory": peaks}
    outputs = {name: np.load(path) for name in speeds if (path := folder / f"{name}.npy").exists()}
    frames = min(map(len, outputs.values()))
    exact = outputs["ours float32"][:frames]
    errors = {name: float(np.linalg.norm(x[:frames] - exact) / np.linalg.norm(exact)) for name, x in outputs.items()}
    return {"title": title, "speeds": speeds, "errors": errors}


def render(results: dict[str, Any]) -> str:
    lines = [
        "| Work | Contender | Audio seconds per second | Times PyTorch's | Times its float32 | Of the limit "
        "| Error | Peak MiB (mapped files) |",
        "|---|---|---:|---:|---:|---:|---:|---:|",
    ]
    for row in results["rows"].values():
        speeds = row["speeds"]
        for number, name in enumerate(in_order(speeds)):
            who, precision = name.split()
            if who == "limit":
                continue
            others = f"pytorch {precision}", "pytorch float32", f"limit {precision}"
            ratios = [
                f"{statistics.median(np.divide(speeds[name], speeds[other])):.2f}" if other in speeds else ""
                for other in others
            ]
            error = f"{row['errors'][name]:.1%}" if "errors" in row else ""
            peak = row["memory"][name] if "memory" in row else ""
            cells = "" if number else row["title"], name_of(name), peers.with_spread(speeds[name]), *ratios, error, peak
            lines.append(f"| {' | '.join(cells)} |")
    notes = [f"- {name}: {value}" for name, value in results["setup"].items()]
    notes.append("- Medians. A ratio compares turns on one batch. The error is one clip's distance from our float32.")
    return "\n".join([*lines, "", *notes])


def run_benchmark(arguments: argparse.Namespace) -> None:
    arguments.work = arguments.work.resolve()
    arguments.work.mkdir(parents=True, exist_ok=True)
    python = peers.python_with("transformers", arguments.torch_python, sys.executable, arguments.work)
    path = arguments.results or arguments.work / "encoder_speed.json"
    results = json.loads(path.read_text()) if path.exists() else {"rows": {}}
    results["setup"] = peers.describe_setup({"transformers": python})
    if arguments.cpu_time:
        results["setup"]["CPU"] += ", by CPU time"
    samples = list(read_manifest(str(arguments.corpus / "train.csv")))
    clips = [
        (each.read(peers.SAMPLE_RATE).samples, each.transcript)
        for each in samples[:: -(-len(samples) // SAMPLED_CLIPS)]
    ]
    clips.sort(key=lambda clip: len(clip[0]))
    for name in arguments.rows:
        if ROWS[name].tuned_in == "bfloat16" and not cpu_has_bfloat16():
            print(f"Skipped {name}: this processor has no bfloat16.", file=sys.stderr)
            continue
        print(f"{name}: running, with logs in {arguments.work}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            results["rows"][name] = race(ROWS[name], clips, python, arguments, Path(folder))
        files.write_text(path, json.dumps(results, indent=1) + "\n")
    print(render(results))
    if arguments.chart:
        files.write_text(arguments.chart, draw_chart(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    peers.add_transformers_arguments(parser)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=ROWS, help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="timed batches")
    parser.add_argument("--layers", type=int, help="at most so many, for a quick trial")
    parser.add_argument("--cpu_time", action="store_true", help="in place of wall time: for one core of a busy machine")
    parser.add_argument("--results", type=Path, help="the JSON file. Rows already in it are kept unless run again")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the results in")
    peers.run(run_benchmark, parser)


if __name__ == "__main__":
    main()
