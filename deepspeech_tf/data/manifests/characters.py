"""Characters of the transcripts that the alphabet lacks: where they are, and the fix."""

import functools
from collections import Counter
from collections.abc import Iterable

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.console import count
from deepspeech_tf.data import lookalikes, text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.spelling import TextRules

_MOST_SHOWN = 60


class UnknownCharacters:
    def __init__(self, alphabet: Alphabet, alphabet_is_fixed: bool) -> None:
        """`alphabet_is_fixed` if a checkpoint was trained with it, so that it cannot simply be edited."""
        self._alphabet = alphabet
        self._alphabet_is_fixed = alphabet_is_fixed
        self._counts: Counter[str] = Counter()
        self._first_place: dict[str, str] = {}
        self._left_by_normalizing: set[str] = set()

    @functools.cached_property
    def _rules(self) -> TextRules:
        return TextRules(TextOptions(normalize_text=True), self._alphabet.labels)

    def add(self, sample: Sample, characters: Iterable[str]) -> None:
        for character in characters:
            self._counts[character] += 1
            self._first_place.setdefault(character, sample.place)
        self._left_by_normalizing.update(self._alphabet.spell(self._rules.apply(sample.transcript))[1])

    def report(self) -> str:
        """Empty if there are none."""
        if not self._counts:
            return ""
        lines = [f"The transcripts hold {count(len(self._counts), 'character')} not in {self._alphabet.origin}:"]
        lines += [
            f"  {text.describe(character)}: {count(times, 'time')}, first in {self._first_place[character]}"
            for character, times in self._counts.most_common(_MOST_SHOWN)
        ]
        if rest := self._counts.most_common()[_MOST_SHOWN:]:
            lines.append("  and: " + ", ".join(f"{character} ({times})" for character, times in rest))
        return "\n".join(lines + self._fixes())

    def _fixes(self) -> list[str]:
        left = self._left_by_normalizing
        if not left:
            return ["Pass --normalize_text, with none of them in --keep_characters: its rules remove them all."]
        fixes = []
        if self._counts.keys() - left:
            fixes.append("--normalize_text (lower case, no punctuation) removes some of them.")
        alike = [(each, lookalikes.nearest(each, self._alphabet.labels)) for each in sorted(left)[:_MOST_SHOWN]]
        if pairs := [(old, new) for old, new in alike if new]:
            shown = ", ".join(f"{text.describe(old)} like {text.describe(new)}" for old, new in pairs)
            fixes.append(
                f"Some look like a label: {shown}. If they are the same letter: {lookalikes.merge_flag(pairs)}"
            )
        if " " in left:
            fixes.append("The alphabet needs a line that holds one space; an editor may have trimmed it.")
        if "#" in left:
            fixes.append("In an alphabet, write the label # as \\#, since # starts a comment.")
        if "\ufffd" in left:
            fixes.append("U+FFFD stands for a letter that was lost to a wrong encoding. Export the text again.")
        if any(character.isdigit() for character in left):
            fixes.append("Write numbers out as they are spoken.")
        if self._alphabet_is_fixed:
            fixes.append(
                "The checkpoint can only spell with its own alphabet. Correct those transcripts, or fine-tune "
                "it on a new alphabet with --load_checkpoint_dir, --drop_source_layers 1 and a new "
                "--save_checkpoint_dir."
            )
        else:
            fixes.append(
                "Correct those transcripts, add the characters to the alphabet (one a line), or leave out "
                "--alphabet_config_path to have an alphabet built from the data."
            )
        return fixes
