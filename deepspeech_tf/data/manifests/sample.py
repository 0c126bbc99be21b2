"""One clip of a corpus, whichever kind of file listed it."""

from dataclasses import dataclass, field

from deepspeech_tf.data.audio import reading


def seconds_text(seconds: float) -> str:
    """To the microsecond, which is finer than a sample, and never with an exponent."""
    return f"{seconds:.6f}".rstrip("0").rstrip(".")


@dataclass(frozen=True, slots=True)
class Sample:
    """A row of a CSV. Other formats subclass it, and say where their audio lies."""

    path: str  # the file that holds the audio
    transcript: str  # as `text.clean` leaves it
    manifest: str
    line: int
    start: float | None = field(default=None, kw_only=True)  # seconds into the file; None is its start
    end: float | None = field(default=None, kw_only=True)  # None is its end
    speaker: str = field(default="", kw_only=True)

    @property
    def name(self) -> str:
        """What reports call the clip. No two clips with different audio share a name."""
        if not self.is_segment:
            return self.path
        end = "" if self.end is None else f",{seconds_text(self.end)}"
        return f"{self.path}#t={seconds_text(self.start or 0)}{end}"  # as a URL names a part of a recording

    @property
    def is_segment(self) -> bool:
        return bool(self.start) or self.end is not None

    @property
    def place(self) -> str:
        return f"{self.manifest}, line {self.line}"

    def read(self, rate: int) -> reading.Clip:
        """Raises `reading.AudioError`."""
        if self.is_segment:
            return reading.read_segment(self.path, self.start or 0.0, self.end, rate, self.name)
        return reading.read_audio(self.path, rate)
