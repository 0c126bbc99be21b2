"""Writes the files in this folder: a small ARPA model, and KenLM 0.3.0's binaries of it in each layout.

python tests/kenlm/make.py /path/to/build_binary
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent)]

from lm_helpers import make_scorer, model_entries, random_sentences  # noqa: E402

LAYOUTS = {
    "probing": ["probing"],
    "short_pointers": ["-a", "255", "trie"],
    "quantised": ["-a", "255", "-q", "8", "-b", "7", "trie"],
}

with tempfile.TemporaryDirectory() as folder:
    entries = model_entries(make_scorer(Path(folder), random_sentences(120), arpa_order=4)[1])
    # As SRILM's pruning does, drop some n-grams with which longer ones end.
    contexts = {words[:-1] for words in entries}
    for words in [words for words in entries if len(words) in (2, 3) and words not in contexts][::5]:
        del entries[words]
    sections = [[words for words in entries if len(words) == length] for length in range(1, 5)]
    lines = ["\\data\\", *(f"ngram {length}={len(each)}" for length, each in enumerate(sections, 1))]
    for length, section in enumerate(sections, 1):
        lines += ["", f"\\{length}-grams:"]
        for words in section:
            log_prob, backoff = entries[words]
            lines.append(f"{log_prob:.4f}\t{' '.join(words)}" + (f"\t{backoff:.4f}" if length < 4 else ""))
    arpa = Path(folder) / "model.arpa"
    arpa.write_text("\n".join([*lines, "", "\\end\\", ""]))
    (HERE / "model.arpa.gz").write_bytes(gzip.compress(arpa.read_bytes(), mtime=0))
    for name, flags in LAYOUTS.items():
        subprocess.run([sys.argv[1], "-v", *flags, arpa, HERE / f"{name}.binary"], check=True)
