"""Exports a model as int8 and as float, and runs both files in the clients that users have deployed.

    python3.10 -m venv stt && stt/bin/pip install stt==1.4.0 "numpy<2"
    python3.9 -m venv ds && ds/bin/pip install deepspeech-tflite==0.9.3 "numpy<2"
    python benchmarks/old_clients.py CHECKPOINT test.csv --stt_python stt/bin/python \\
        --deepspeech_python ds/bin/python

Each client's transcripts are compared with those that deepspeech-tf gets from the checkpoint, at the
same beam width. They need not all be equal, since a client adds one padded window to the end of a clip.
The exit code is 1 if a client fails, or differs in more than --max_difference of the characters.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf import console
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.devices import runtime
from deepspeech_tf.export.write import export_model
from deepspeech_tf.inference.transcription import Transcriber
from deepspeech_tf.inference.with_keras import KerasRunner

BEAM_WIDTH = ExportOptions().export_beam_width
CLIENTS = {"stt": "stt", "deepspeech": "deepspeech-tflite"}  # module -> package

CLIENT_PROGRAM = """
import importlib, json, sys, wave
import numpy as np
job = json.load(sys.stdin)
client = importlib.import_module(job["module"])
model = client.Model(job["model"])
if job["scorer"]:
    model.enableExternalScorer(job["scorer"])
texts = []
for path in job["clips"]:
    with wave.open(path) as clip:
        samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16)
    stream = model.createStream()
    for start in range(0, len(samples), 1000):
        stream.feedAudioContent(samples[start : start + 1000])
    texts.append(stream.finishStream())
print(json.dumps({"version": client.version(), "texts": texts}))
"""


def character_error(references: list[str], results: list[str]) -> float:
    edits = sum(Levenshtein.distance(*pair) for pair in zip(references, results, strict=True))
    return edits / max(1, sum(map(len, references)))


def run_client(python: str, **job: object) -> tuple[str, list[str]]:
    done = subprocess.run([python, "-c", CLIENT_PROGRAM], input=json.dumps(job), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job['module']} failed on {job['model']} with code {done.returncode}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    return result["version"], [" ".join(text.split()) for text in result["texts"]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="anything that --checkpoint_dir takes")
    parser.add_argument("test_files", nargs="+", help="CSV or SDB files")
    for module, package in CLIENTS.items():
        parser.add_argument(f"--{module}_python", required=True, help=f"a Python that has {package}")
    parser.add_argument("--scorer_path", default="")
    parser.add_argument("--clips", type=int, default=50, help="use the first N clips")
    parser.add_argument("--max_difference", type=float, default=0.05)
    return parser.parse_args()


def compare(arguments: argparse.Namespace, folder: Path) -> bool:
    config = Config.of(
        checkpoint_dir=arguments.checkpoint,
        scorer_path=arguments.scorer_path,
        beam_width=BEAM_WIDTH,
        device="cpu",
    )
    devices = runtime.start(config.devices)
    spec, weights = load_for_use(config)
    rate = spec.features.audio_sample_rate
    samples = [sample for path in arguments.test_files for sample in read_manifest(path)][: arguments.clips]
    clips = [str(folder / f"{number}.wav") for number in range(len(samples))]
    for sample, clip in zip(samples, clips, strict=True):
        soundfile.write(clip, np.rint(sample.read(rate).samples.clip(-1, 1) * 32767).astype(np.int16), rate)
    transcriber = Transcriber(KerasRunner(spec, weights, devices), build_decoder(config.decoding, spec.alphabet))
    own = [transcriber.transcribe(clip).text for clip in clips]
    truth = [sample.transcript for sample in samples]

    print("| Runs in | Weights | Same transcript | Characters that differ | CER |\n|---|---|---:|---:|---:|")
    print(f"| deepspeech-tf | checkpoint | | | {character_error(truth, own):.1%} |")
    differences = []
    for kind in ("int8", "float"):
        options = ExportOptions(
            str(folder / kind), export_onnx=False, export_savedmodel=False, export_quantize=kind == "int8"
        )
        model = str(export_model(spec, weights, options)[0])
        for module, package in CLIENTS.items():
            python = getattr(arguments, f"{module}_python")
            version, texts = run_client(python, module=module, model=model, scorer=arguments.scorer_path, clips=clips)
            same = sum(ours == theirs for ours, theirs in zip(own, texts, strict=True))
            differences.append(character_error(own, texts))
            print(
                f"| {package} {version} | {kind} | {same} of {len(clips)} | {differences[-1]:.1%} "
                f"| {character_error(truth, texts):.1%} |"
            )
    return max(differences) <= arguments.max_difference


def main() -> int:
    arguments = parse_arguments()
    console.configure(log_level=2)
    with tempfile.TemporaryDirectory() as folder:
        return 0 if compare(arguments, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
