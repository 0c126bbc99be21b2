"""A published recogniser's tokens -> an alphabet."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeech_tf.console import log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.errors import UserError

_SPECIAL = re.compile(r"<.+>|\[.+\]")  # such as <s> and [UNK], which spell nothing


def alphabet_of(
    folder: Path, tokens: Mapping[str, Any], tokenizer: Mapping[str, Any], blank: int, outputs: int, language: str
) -> tuple[Alphabet, list[int]]:
    """The alphabet, and the recogniser's output for each of its labels and then for the blank."""
    if any(isinstance(each, dict) for each in tokens.values()):  # one for each language
        language = language or tokenizer.get("target_lang") or ""
        if language not in tokens:
            listed = ", ".join(sorted(tokens)[:12]) + (", ..." if len(tokens) > 12 else "")
            raise UserError(f"{folder} knows several languages. Choose one with --source_language: {listed}.")
        log.info("Using its alphabet and adapters for %s. --source_language chooses others.", language)
        tokens = tokens[language]
        blank = tokens.get("<pad>", blank)
    if not tokens or not all(isinstance(column, int) and 0 <= column < outputs for column in (*tokens.values(), blank)):
        raise UserError(f"{folder / 'vocab.json'} does not fit the model's {outputs} outputs. Download both again.")
    space = tokenizer.get("word_delimiter_token") or "|"
    columns = {
        " " if token == space else unicodedata.normalize("NFC", token): column
        for token, column in sorted(tokens.items(), key=lambda item: item[1])
        if column != blank and not _SPECIAL.fullmatch(token)
    }
    labels = tuple(columns)
    if "".join(labels).isupper() and len({label.lower() for label in labels}) == len(labels):
        log.info("The recogniser's letters are all capitals. They are taken as small letters.")
        labels = tuple(label.lower() for label in labels)
    return Alphabet(labels, origin="the recogniser's alphabet"), [*columns.values(), blank]
