"""pyctcdecode on stored logits: python pyctc.py LM.arpa DEV.npz TEST.npz. Prints its results as JSON."""

import json
import sys
import time

import numpy as np
from pyctcdecode import build_ctcdecoder
from rapidfuzz.distance import Levenshtein
from scipy.special import log_softmax

TUNING_WIDTH, LEAST_LOG_PROB = 8, -5  # the second is its default


def read(path: str) -> list[tuple[str, np.ndarray]]:
    """A stretch of frames in which it would try only the blank becomes one frame, which saves time alone."""
    stored, clips = np.load(path), []
    for number, text in enumerate(stored["texts"].tolist()):
        log_probs = log_softmax(stored[f"logits_{number}"].astype(np.float64), axis=1)
        sounding = log_probs[:, :-1].max(axis=1) >= LEAST_LOG_PROB
        clips.append((text, log_probs[sounding | np.r_[True, sounding[:-1]]]))
    return clips


arpa, dev_path, test_path = sys.argv[1:]
decoder, dev = build_ctcdecoder([*np.load(dev_path)["labels"].tolist(), ""], arpa), read(dev_path)


def word_errors(weights: dict[str, float]) -> int:
    decoder.reset_params(**weights)
    return sum(Levenshtein.distance(text.split(), decoder.decode(clip, TUNING_WIDTH).split()) for text, clip in dev)


# From its defaults, each weight in turn moves for as long as that lowers the dev WER.
best = {"alpha": 0.5, "beta": 1.5, "unk_score_offset": -10.0}
fewest = word_errors(best)
for name, step in {"unk_score_offset": 4.0, "alpha": 0.2, "beta": -1.5}.items():
    for direction in (step, -step):
        start = best
        while (errors := word_errors(tried := {**best, name: best[name] + direction})) < fewest:
            best, fewest = tried, errors
        if best is not start:
            break

decoder.reset_params(**best)
test, started = read(test_path), time.process_time()
texts = [decoder.decode(clip) for _, clip in test]
print(json.dumps({"texts": texts, "seconds": time.process_time() - started, "weights": best}))
