"""A speech recognizer: an encoder of one window of sound, and a decoder that attends to it."""

from typing import Literal

from pydantic import BaseModel, PositiveInt

from etkit.spec.files import FileName

SpeechTask = Literal["transcribe", "translate"]

# The same encoder and decoder under the names, and with the inputs, that two kinds of app want.
ENCODER, STEERED_DECODER = "encoder", "text_decoder"  # ExecuTorch's speech runner
SAMPLE_ENCODER, DECODER = "encode", "decode"  # React Native ExecuTorch

# Added to a language's token, as the start token of ExecuTorch's runner, it asks for a translation.
TRANSLATING = 1_000_000


class Speech(BaseModel):
    sample_rate: PositiveInt
    window_seconds: PositiveInt
    features_shape: tuple[int, int, int]  # [1, bins, frames] of one window
    preprocessor: FileName | None = None  # from a window's samples to its features
    seconds_per_timestamp: float
    start_token: int
    end_token: int
    no_timestamps_token: int  # the timestamps follow it, and the token for "no speech" is just before it
    languages: dict[str, int]  # tokens by code; none in a model for English alone
    tasks: dict[SpeechTask, int]
    language: str | None  # the one that the checkpoint's settings fix
    task: SpeechTask
    suppressed: list[int]
    suppressed_first: list[int]

    @property
    def window(self) -> int:
        """In samples."""
        return self.sample_rate * self.window_seconds

    def prompt(self, language: str | None, task: SpeechTask) -> list[int]:
        """Up to the choice between timestamps and none."""
        if not self.languages:
            return [self.start_token]
        assert language is not None
        return [self.start_token, self.languages[language], self.tasks[task]]
