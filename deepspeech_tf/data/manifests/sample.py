"""One clip of a corpus, whichever kind of file listed it."""

from dataclasses import dataclass

from deepspeech_tf.data.audio import reading


@dataclass(frozen=True, slots=True)
class Sample:
    """A row of a CSV. Other formats subclass it, and say where their audio lies."""

    path: str  # the file that holds the audio
    transcript: str  # as `text.clean` leaves it
    manifest: str
    line: int

    @property
    def name(self) -> str:
        """What reports call the clip. No two clips with different audio share a name."""
        return self.path

    @property
    def place(self) -> str:
        return f"{self.manifest}, line {self.line}"

    def read(self, rate: int) -> reading.Clip:
        """Raises `reading.AudioError`."""
        return reading.read_audio(self.path, rate)
