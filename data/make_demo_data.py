"""Synthesises the demo's speech with eSpeak NG: python data/make_demo_data.py [--output DIR]"""

import argparse
import csv
import io
import itertools
import random
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

SEED = 1
SAMPLE_RATE = 16_000
# libsndfile's scale, on which 1 is the smallest file. This gives about 11 kbit/s.
OPUS_COMPRESSION = 0.98
VARIANTS = ("m1", "m3", "m7", "f2", "f3", "f4")


@dataclass(frozen=True)
class Language:
    name: str
    espeak_voice: str
    labels: str
    # Slots are separated by spaces and a slot's choices by "|"; "_" is a space within one choice.
    patterns: tuple[str, ...]
    clip_counts: dict[str, int]


ROOMS = "kitchen|garden|office|bedroom|hall"
TWO_TO_NINE = "two|three|four|five|six|seven|eight|nine"
DIGITS = f"zero|one|{TWO_TO_NINE}"
RUSSIAN_DIGITS = "ноль|один|два|три|четыре|пять|шесть|семь|восемь|девять"

LANGUAGES = (
    Language(
        name="en",
        espeak_voice="en-us",
        labels=" abcdefghijklmnopqrstuvwxyz'",
        patterns=(
            f"turn|switch on|off the {ROOMS} light|fan|radio|heater",
            f"open|close|lock the {ROOMS} door|window|gate |please",
            f"call|dial {DIGITS} {DIGITS} {DIGITS}",
            f"go|move left|right|up|down {TWO_TO_NINE} steps|meters",
        ),
        clip_counts={"train": 640, "dev": 48, "test": 100},
    ),
    Language(
        name="ru",
        espeak_voice="ru",
        labels=" абвгдеёжзийклмнопрстуфхцчшщъыьэюя",
        patterns=(
            "включи|погаси|проверь свет|лампу|экран|фонарь на_кухне|в_саду|в_зале|дома |сейчас",
            f"набери|номер {RUSSIAN_DIGITS} {RUSSIAN_DIGITS} {RUSSIAN_DIGITS}",
        ),
        clip_counts={"train": 240, "dev": 24, "test": 40},
    ),
)


def expand(pattern: str) -> list[str]:
    slots = [slot.split("|") for slot in pattern.split()]
    return [" ".join(filter(None, words)).replace("_", " ") for words in itertools.product(*slots)]


def choose_sentences(language: Language, rng: random.Random) -> dict[str, list[str]]:
    """Each set draws equally on every pattern, and no sentence is in two sets."""
    sets: dict[str, list[str]] = {name: [] for name in language.clip_counts}
    for pattern in language.patterns:
        unused = expand(pattern)
        rng.shuffle(unused)
        share = {name: count // len(language.patterns) for name, count in language.clip_counts.items()}
        for name in ("test", "dev"):
            sets[name] += [unused.pop() for _ in range(share[name])]
        # A small pattern runs out, so its training sentences are spoken more than once.
        sets["train"] += itertools.islice(itertools.cycle(unused), share["train"])
    for sentences in sets.values():
        rng.shuffle(sentences)
    return sets


def speak(sentence: str, voice: str, rng: random.Random) -> np.ndarray:
    """The sentence as float32 samples, at a random speed, pitch and level."""
    words_per_minute, pitch = rng.randint(165, 195), rng.randint(40, 60)
    command = ["espeak-ng", "--stdout", "-z", "-v", voice, "-s", str(words_per_minute), "-p", str(pitch)]
    wav = subprocess.run(command, input=sentence.encode(), stdout=subprocess.PIPE, check=True).stdout
    speech, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    speech = soxr.resample(speech, rate, SAMPLE_RATE)
    # Voices with an echo trail off slowly, which would cost training time and teach nothing.
    audible = np.flatnonzero(np.abs(speech) > 0.01)
    speech = speech[audible[0] : audible[-1]] * rng.uniform(0.4, 0.7) / np.abs(speech).max()
    speech = np.pad(speech, (int(rng.uniform(0.03, 0.08) * SAMPLE_RATE), int(0.12 * SAMPLE_RATE)))
    # No microphone records exact zeros, and their logarithm would dwarf every other feature.
    hiss = np.random.default_rng(rng.getrandbits(32)).normal(0, 0.001, len(speech))
    return (speech + hiss).astype(np.float32)


def write_language(language: Language, output: Path) -> None:
    rng = random.Random(f"{SEED} {language.name}")
    folder = output / language.name
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    # The English alphabet is DeepSpeech's, and stays where its users expect it.
    alphabet = (output if language.name == "en" else folder) / "alphabet.txt"
    header = "# One label a line. The first label is the space.\n"
    alphabet.write_text(header + "".join(f"{label}\n" for label in language.labels), encoding="utf-8")

    for name, sentences in choose_sentences(language, rng).items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["wav_filename", "wav_filesize", "transcript"])
            for index, (sentence, variant) in enumerate(zip(sentences, itertools.cycle(VARIANTS))):
                clip = f"audio/{name}-{index:03}.opus"
                samples = speak(sentence, f"{language.espeak_voice}+{variant}", rng)
                soundfile.write(
                    folder / clip,
                    samples,
                    SAMPLE_RATE,
                    format="OGG",
                    subtype="OPUS",
                    compression_level=OPUS_COMPRESSION,
                )
                writer.writerow([clip, (folder / clip).stat().st_size, sentence])
        print(f"{folder / name}.csv: {len(sentences)} clips")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent, help="default: data/")
    output = parser.parse_args().output
    if not shutil.which("espeak-ng"):
        parser.error("espeak-ng is not installed. On Debian or Ubuntu: apt install espeak-ng")
    for language in LANGUAGES:
        write_language(language, output)


if __name__ == "__main__":
    main()
