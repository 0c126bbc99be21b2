"""Times `transcribe` of exports, from the command to the text.

    python benchmarks/export_speed.py short TEST_CSV EXPORT...
    python benchmarks/export_speed.py long TEST_CSV EXPORT --original facebook/wav2vec2-base-960h --torch_python PYTHON

`short` transcribes the clip that is nearest to 5 s. `long` joins the clips into one recording, and gives it also to
sherpa-onnx, with the same ONNX file, and to the pipeline of Transformers, with the model that was exported.
sherpa-onnx is handed the clips' true bounds, so unlike us it spends no time on finding the speech.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import soundfile

from commands import print_races, timed
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.devices.machine import usable_cores
from peers import SAMPLE_RATE
from runs import describe_cpu, script

SHORT_S, PAUSE_S = 5, 0.5

SHERPA = """
import json, sys, sherpa_onnx, soundfile
folder, file, bounds, threads = sys.argv[1:]
model = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(
    model=f"{folder}/model.onnx", tokens=f"{folder}/tokens.txt", num_threads=int(threads)
)
samples, rate = soundfile.read(file, dtype="float32")
for start, end in json.load(open(bounds)):
    stream = model.create_stream()
    stream.accept_waveform(rate, samples[start:end])
    model.decode_stream(stream)
    print(stream.result.text)
"""
# With strides shorter than the default, a sixth of the chunk on each side, which would add half to its work.
TRANSFORMERS = """
import sys, soundfile, torch, transformers
name, file, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
pipeline = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
print(pipeline(soundfile.read(file, dtype="float32")[0], chunk_length_s=15, stride_length_s=1)["text"])
"""


def short(arguments: argparse.Namespace, scratch: Path) -> None:
    clips = (sample.read(SAMPLE_RATE).samples for sample in itertools.islice(read_manifest(arguments.test_csv), 50))
    clip = min(clips, key=lambda samples: abs(len(samples) - SHORT_S * SAMPLE_RATE))
    soundfile.write(file := scratch / "short.wav", clip, SAMPLE_RATE)
    race = {}
    for export in arguments.exports:
        name = f"{export.name}, {sum(each.stat().st_size for each in export.glob('model.*')) / 1e6:.0f} MB"
        race[f"{name}, greedy"] = script("transcribe", "--checkpoint_dir", export, "--greedy", file)
        if (export / "model.scorer").exists():
            race[f"{name}, with its scorer"] = script("transcribe", "--checkpoint_dir", export, file)
        timed([*race.values()][-1])  # compiles the beam search, and brings the files into memory
    print_races({f"one file of {len(clip) / SAMPLE_RATE:.1f} s": race}, arguments.rounds)


def long(arguments: argparse.Namespace, scratch: Path) -> None:
    file, bounds, texts = scratch / "long.wav", [], []
    with soundfile.SoundFile(file, "w", SAMPLE_RATE, 1) as recording:
        for sample in itertools.cycle(read_manifest(arguments.test_csv)):
            if recording.frames >= arguments.minutes * 60 * SAMPLE_RATE:
                break
            samples = sample.read(SAMPLE_RATE).samples
            bounds.append((recording.frames, recording.frames + len(samples)))
            texts.append(sample.transcript)
            recording.write(np.pad(samples, (0, int(PAUSE_S * SAMPLE_RATE))))
    (scratch / "bounds.json").write_text(json.dumps(bounds))
    export, cores = arguments.exports[0], usable_cores()
    race = {
        "sherpa-onnx": [sys.executable, "-c", SHERPA, export, file, scratch / "bounds.json", cores],
        "deepspeech-tf": script("transcribe", "--checkpoint_dir", export, "--greedy", file),
    }
    if arguments.original:
        race["Transformers"] = [arguments.torch_python, "-c", TRANSFORMERS, arguments.original, file, cores]
    outputs = print_races({f"{bounds[-1][1] / SAMPLE_RATE / 60:.1f} minutes": race}, arguments.rounds)
    print()
    for name, output in outputs.items():
        print(f"- WER of {name}: {jiwer.wer(' '.join(texts), ' '.join(output.lower().split())):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=("short", "long"))
    parser.add_argument("test_csv")
    parser.add_argument("exports", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=60, help="of the long recording")
    parser.add_argument("--original", help="the exported model's name on Hugging Face")
    parser.add_argument("--torch_python", default=sys.executable, help="a Python with Transformers and soundfile")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (short if arguments.work == "short" else long)(arguments, Path(scratch))
    print(f"\n- CPU: {describe_cpu()}")


if __name__ == "__main__":
    main()
