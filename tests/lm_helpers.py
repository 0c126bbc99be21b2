"""Small language models and logits, and plain references to check the fast code against."""

import itertools
import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.scorer import ScorerOptions
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.decoding import kernels
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.lm.build import build_scorer
from deepspeech_tf.files import read_lines

KENLM_FILES = Path(__file__).parent / "kenlm"
SENTENCES = ["the cat sat on the mat", "the dog sat", "a fox saw the quiet cat", "it's a good dog"]


def write_alphabet(folder, alphabet=ENGLISH):
    path = folder / "alphabet.txt"
    path.write_text(alphabet.to_text(), encoding="utf-8")
    return path


def make_scorer(folder, sentences=SENTENCES, alphabet=ENGLISH, **options):
    """Returns the scorer's path and the model in it. Its vocabulary is closed, unless the options say otherwise."""
    options = {"closed_vocabulary": True, **options}
    text, output = folder / "text.txt", folder / "made.scorer"
    text.write_text("\n".join(sentences), encoding="utf-8")
    labels = "" if alphabet.bytes_mode else str(write_alphabet(folder, alphabet))
    scorer_options = ScorerOptions(text=(str(text),), output=str(output), **options)
    return output, build_scorer(scorer_options, TextOptions(labels, alphabet.bytes_mode))


def decoder_for(path, alphabet=ENGLISH, **options):
    return build_decoder(DecodingOptions(scorer_path=str(path), **options), alphabet)


def random_sentences(number, vocabulary=30, seed=0):
    """Words of a Zipf distribution, each of which makes certain others likely."""
    random = np.random.default_rng(seed)
    words = ["".join(random.choice(list("abcdefgh"), random.integers(2, 6))) for _ in range(vocabulary)]
    ranks = (random.zipf(1.6, random.integers(1, 9)).cumsum() % vocabulary for _ in range(number))
    return [" ".join(words[rank] for rank in each) for each in ranks]


def spoken(transcript, alphabet=ENGLISH, margin=12.0, noise=0.0, seed=0):
    """Logits in which label i is at frame 2i, with a blank after it."""
    path = [each for label in alphabet.encode(transcript) for each in (label, alphabet.blank)]
    logits = np.random.default_rng(seed).normal(0, noise, (len(path), alphabet.num_classes))
    logits[np.arange(len(path)), path] += margin
    return logits.astype(np.float32)


def misheard(said, heard, alphabet=ENGLISH):
    """Logits in which `heard` is a little likelier than `said`, which has as many labels."""
    return np.maximum(spoken(said, alphabet, margin=13.5), spoken(heard, alphabet, margin=14))


def searched(decoder, logits):
    search = decoder.start()
    search.feed(logits)
    return search.best()


def arpa_entries(path):
    """{words: (log probability, back-off)}"""
    rows = (line.rstrip("\n").split("\t") for line in read_lines(str(path)) if "\t" in line)
    return {tuple(row[1].split(" ")): (float(row[0]), float(row[2]) if row[2:] else 0.0) for row in rows}


def model_entries(model):
    entries, lower, size = {}, [()], len(model.words)
    for level in model.levels:
        lower = [(model.words[key % size], *lower[key // size]) for key in level.keys.tolist()]
        weights = zip(level.log_probs.tolist(), level.backoffs.tolist(), strict=True)
        entries.update(zip(lower, weights, strict=True))
    return entries


def backed_off(entries, words):
    """log10 P(the last word | the others), by the definition of the ARPA format."""
    if words in entries:
        return entries[words][0]
    return entries.get(words[:-1], (0, 0))[1] + backed_off(entries, words[1:])


def looked_up(binary, words):
    """The same from a KenLM binary, as the search reads it."""
    *earlier, word = binary.word_numbers(words)
    context = np.array([*earlier[::-1], *[-1] * 5][:5], np.int32)
    model = kernels.LanguageModel(binary.blocks, binary.tables, 1.0, 0.0)
    return kernels.word_bonus(model, context, np.int32(word)) / math.log(10)


def histories(sentences):
    """Every word of the sentences, with all that comes before it."""
    marked = [("<s>", *sentence.split()) for sentence in sentences]
    return [words[:end] for words in marked for end in range(2, len(words) + 1)]


def text_probabilities(probs, alphabet):
    """Each text's probability, summed over every path through probs [frames, classes]."""
    frames, classes = probs.shape
    totals = defaultdict(float)
    for labels in itertools.product(range(classes), repeat=frames):
        text = alphabet.decode(label for label, _ in itertools.groupby(labels) if label != alphabet.blank)
        totals[text] += probs[range(frames), labels].prod()
    return totals
