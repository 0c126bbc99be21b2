"""Decodes the same logits with this project's beam search and with Coqui STT 1.4's, and compares them.

    python benchmarks/decoder_speed.py CORPUS_FOLDER --coqui_python /path/to/venv/bin/python

That Python (3.10 or older) needs coqui_stt_ctcdecoder 1.4.0, which coqui-stt-training brings. The corpus
folder holds alphabet.txt, train.csv, whose transcripts make the scorer, and test.csv, whose transcripts
are turned into simulated logits of three qualities. --logits adds those of a real network. Each decoder
runs on one thread; the time is the CPU time of decoding alone, at the best of --repeats.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.scorer import DEFAULT_ALPHA, DEFAULT_BETA, ScorerOptions
from deepspeech_tf.data.alphabet import Alphabet, read_alphabet
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.lm.build import build_scorer
from runs import describe_cpu

# By how much the right label leads the others' noise, which has a deviation of 1.5.
MARGINS = {"sharp": 14.0, "typical": 7.5, "weak": 5.5}

COQUI_PROGRAM = """
import json, sys, time
import numpy as np
from coqui_stt_ctcdecoder import Alphabet, Scorer, ctc_beam_search_decoder
job = json.load(sys.stdin)
alphabet = Alphabet(job["alphabet"])
scorer = Scorer(job["alpha"], job["beta"], job["scorer"], alphabet) if job["scorer"] else None
clips = [np.exp(clip - clip.max(1, keepdims=True)).astype(float) for clip in np.load(job["logits"]).values()]
clips = [clip / clip.sum(1, keepdims=True) for clip in clips]
times = []
for _ in range(job["repeats"]):
    start = time.process_time()
    texts = [ctc_beam_search_decoder(clip, alphabet, job["width"], 1.0, 300, scorer)[0][1] for clip in clips]
    times.append(time.process_time() - start)
print(json.dumps([min(times), [" ".join(text.split()) for text in texts]]))
"""


def simulate(transcript: str, alphabet: Alphabet, margin: float, random: np.random.Generator) -> np.ndarray:
    """About 14 labels a second. The lead varies from frame to frame, so some labels are wrong or missed."""
    path = [alphabet.blank] * 10
    for label in alphabet.encode(transcript):
        path += [label] * random.integers(1, 3) + [alphabet.blank] * random.integers(1, 4)
    logits = random.normal(0, 1.5, (len(path), alphabet.num_classes))
    logits[:, alphabet.blank] += 2
    logits[np.arange(len(path)), path] += random.normal(margin, 2, len(path))
    return logits.astype(np.float32)


def time_ours(options: DecodingOptions, alphabet: Alphabet, path: Path, repeats: int) -> tuple[float, list[str]]:
    decoder, clips = build_decoder(options, alphabet), list(np.load(path).values())
    decoder.decode(np.zeros((100, alphabet.num_classes)))  # loads the compiled code
    times = []
    for _ in range(repeats):
        start = time.process_time()
        texts = [decoder.decode(clip) for clip in clips]
        times.append(time.process_time() - start)
    return min(times), texts


def time_coqui(python: str, **job: object) -> tuple[float, list[str]]:
    command = [python, "-c", COQUI_PROGRAM]
    done = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def error_rate(references: list[str], texts: list[str]) -> str:
    if not references:
        return ""
    pairs = [(one.split(), other.split()) for one, other in zip(references, texts, strict=True)]
    return f"{sum(Levenshtein.distance(*pair) for pair in pairs) / sum(len(pair[0]) for pair in pairs):.1%}"


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    alphabet_path, scorer = str(arguments.corpus / "alphabet.txt"), arguments.scorer
    alphabet = read_alphabet(alphabet_path)
    if not scorer:
        scorer = str(folder / "train.scorer")
        text = (str(arguments.corpus / "train.csv"),)
        build_scorer(ScorerOptions(text=text, output=scorer, closed_vocabulary=True), TextOptions(alphabet_path))
    samples = read_manifest(str(arguments.corpus / "test.csv"))[: arguments.clips]
    transcripts = [sample.transcript for sample in samples]
    sets: dict[str, tuple[Path, list[str]]] = {"real": (arguments.logits, [])} if arguments.logits else {}
    for name, margin in MARGINS.items():
        random = np.random.default_rng(0)
        np.savez(folder / name, *(simulate(each, alphabet, margin, random) for each in transcripts))
        sets[name] = (folder / f"{name}.npz", transcripts)

    print(f"{describe_cpu()}. Times are in ms per frame; a frame is 20 ms of audio.\n")
    print("| Logits | Scorer | Beam | Coqui | Ours | Speed-up | Same text | Coqui's WER | Our WER |")
    print("|---|---|" + "---:|" * 7)
    for name, (path, references) in sets.items():
        frames = sum(map(len, np.load(path).values()))
        for used, width in ((used, width) for used in (scorer, "") for width in arguments.beam_widths):
            weights = (DEFAULT_ALPHA, DEFAULT_BETA) if used else ()
            ours, our_texts = time_ours(DecodingOptions(used, width, *weights), alphabet, path, arguments.repeats)
            job = {"alphabet": alphabet_path, "scorer": used, "logits": str(path), "width": width}
            theirs, their_texts = time_coqui(
                arguments.coqui_python, alpha=DEFAULT_ALPHA, beta=DEFAULT_BETA, repeats=arguments.repeats, **job
            )
            same = sum(one == other for one, other in zip(our_texts, their_texts, strict=True))
            print(
                f"| {name} | {'yes' if used else 'no'} | {width} | {1000 * theirs / frames:.3f} "
                f"| {1000 * ours / frames:.3f} | {theirs / ours:.1f}x | {same} of {len(our_texts)} "
                f"| {error_rate(references, their_texts)} | {error_rate(references, our_texts)} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--coqui_python", required=True)
    parser.add_argument("--scorer", default="", help="a .scorer to use in place of one made from train.csv")
    parser.add_argument("--logits", type=Path, help="an .npz with one [frames, classes] array for each clip")
    parser.add_argument("--clips", type=int, default=5, help="test transcripts to simulate")
    parser.add_argument("--beam_widths", type=int, nargs="+", default=[16, 128, 1024])
    parser.add_argument("--repeats", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
