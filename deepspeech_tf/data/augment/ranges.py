"""A parameter of an augmentation, and DeepSpeech's ranges for its value: v, v~r, a:b and a:b~r."""

import math
import re
from dataclasses import dataclass

import numpy as np

_NUMBER = r"\s*([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*"
_RANGE = re.compile(f"{_NUMBER}(?::{_NUMBER})?(?:~{_NUMBER})?")


@dataclass(frozen=True)
class Range:
    start: float
    end: float
    spread: float = 0.0
    whole: bool = False
    floor: float = -math.inf  # a draw below it counts as it

    def draw(self, clock: float, random: np.random.Generator) -> float:
        """`clock` is the run's progress, from 0 to 1."""
        value = self.start
        if self.end != self.start:
            value += (self.end - self.start) * min(max(clock, 0.0), 1.0)
        if self.spread:
            value = max(value + random.uniform(-self.spread, self.spread), self.floor)
        return round(value) if self.whole else value

    @property
    def lowest(self) -> float:
        return max(min(self.start, self.end) - self.spread, self.floor)

    @property
    def highest(self) -> float:
        return max(self.start, self.end) + self.spread

    def __str__(self) -> str:
        end = f":{self.end:g}" if self.end != self.start else ""
        spread = f"~{self.spread:g}" if self.spread else ""
        return f"{self.start:g}{end}{spread}"


@dataclass(frozen=True)
class Parameter:
    default: str
    lowest: float
    highest: float
    whole: bool = False
    fixed: bool = False  # it takes no range
    replaces: str = ""  # a parameter whose default is 0 once this one is given

    def parse(self, text: str) -> Range:
        """Raises ValueError, with words that follow the parameter's name."""
        match = _RANGE.fullmatch(text.replace("\u2212", "-"))
        if not match:
            forms = "a number" if self.fixed else "a number or a range (v~r, a:b or a:b~r)"
            raise ValueError(f'must be {forms}, not "{text}"')
        if self.fixed and (match[2] or match[3]):
            raise ValueError(f'takes one number, not the range "{text}"')
        start, end, spread = float(match[1]), float(match[2] or match[1]), float(match[3] or 0)
        if spread < 0:
            raise ValueError(f'needs a positive number after ~, not "{text}"')
        # An amount may spread below zero, which means none of it.
        value = Range(start, end, spread, self.whole, 0 if self.lowest == 0 else -math.inf)
        if not self.lowest <= min(start, end, value.lowest) <= value.highest <= self.highest:
            raise ValueError(f'must stay from {self.lowest:g} to {self.highest:g}, which "{text}" does not')
        if self.whole and not all(number.is_integer() for number in (start, end, spread)):
            raise ValueError(f'takes whole numbers, not "{text}"')
        return value
