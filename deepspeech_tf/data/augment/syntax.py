"""The text of --augment -> checked augmentations."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data.augment.context import BANDS, SPECTROGRAM
from deepspeech_tf.data.augment.kinds import CHANCE, DOMAINS, KINDS, Kind
from deepspeech_tf.data.augment.ranges import Parameter, Range
from deepspeech_tf.errors import UserError, nearest

_ONE = re.compile(r"(\w+)(?:\s*\[([^\[\]]*)\])?(?:[\s,]+|\Z)")
_FORM = "Write name or name[key=value,key=value], in quotes"


@dataclass(frozen=True)
class Augmentation:
    name: str
    chance: float
    domain: str
    ranges: Mapping[str, Range]
    source: str = ""

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    def stage(self, options: FeatureOptions) -> str:
        after_cache = self.domain == SPECTROGRAM and self.kind.suits_bands and options.extractor.has_bands
        return BANDS if after_cache else self.domain

    def __str__(self) -> str:
        """With its defaults filled in, as --augment takes it."""
        settings = [] if self.chance == 1 else [f"p={self.chance:g}"]
        if self.kind.takes_source:
            settings.append(f"source={self.source}")
        if self.kind.takes_domain:
            settings.append(f"domain={self.domain}")
        settings += [f"{key}={value}" for key, value in self.ranges.items()]
        return f"{self.name}[{','.join(settings)}]"


def parse(texts: Iterable[str]) -> list[Augmentation]:
    """Each text holds one augmentation, or several apart by spaces or commas."""
    augmentations = []
    for text in texts:
        rest = text.strip()
        while rest:
            match = _ONE.match(rest)
            try:
                if not match:
                    raise ValueError(_malformed(rest))
                augmentations.append(_augmentation(match[1].lower(), match[2] or ""))
            except ValueError as error:
                shown = match[0].rstrip(", ") if match else rest
                raise UserError(f'--augment "{shown}": {error}{"" if str(error)[-1] == "?" else "."}') from None
            rest = rest[match.end() :]
    return augmentations


def _malformed(text: str) -> str:
    if text.count("[") != text.count("]"):
        return f"its brackets do not match. {_FORM}, since a shell splits words at spaces"
    return f"this is not an augmentation. {_FORM}"


def _choices(word: str, known: Sequence[str]) -> str:
    guess = nearest(word, known)
    return f'Did you mean "{guess}"?' if guess else f"Choose from {', '.join(known)}"


def _settings(name: str, text: str) -> dict[str, str]:
    kind = KINDS[name]
    general = {"p": True, "source": kind.takes_source, "domain": kind.takes_domain}
    keys = [key for key, taken in general.items() if taken] + list(kind.parameters)
    settings: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals:
            hint = ", and decimals with a point" if settings and item[0].isdigit() else ""
            raise ValueError(f'"{item}" is not a setting. Write key=value{hint}')
        if key not in keys:
            raise ValueError(f'{name} has no setting "{key}". {_choices(key, keys)}')
        if key in settings:
            raise ValueError(f"{key} is set twice. Keep one")
        settings[key] = value
    return settings


def _augmentation(name: str, text: str) -> Augmentation:
    if name not in KINDS:
        other_flag = nearest(name, ["speed", "speed_perturbation"])
        hint = "For changes of speed, use --speed_factors" if other_flag else _choices(name, list(KINDS))
        raise ValueError(f'there is no augmentation "{name}". {hint}')
    kind, given = KINDS[name], _settings(name, text)
    domain = given.get("domain", kind.domain)
    if "domain" in given and domain not in DOMAINS:
        raise ValueError(f'there is no domain "{domain}". {_choices(domain, DOMAINS)}')
    if kind.takes_source and not given.get("source"):
        raise ValueError(f"it needs a CSV or SDB of sounds. Write {name}[source=noise.csv]")
    for key, parameter in kind.parameters.items():
        if key in given and parameter.replaces:
            given.setdefault(parameter.replaces, "0")

    def value(key: str, parameter: Parameter) -> Range:
        try:
            return parameter.parse(given.get(key, parameter.default))
        except ValueError as error:
            raise ValueError(f"{key} {error}") from None

    ranges = {key: value(key, parameter) for key, parameter in kind.parameters.items()}
    return Augmentation(name, value("p", CHANCE).start, domain, ranges, given.get("source", ""))
