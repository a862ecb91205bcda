"""Whether a decoder guesses tokens inside its file. See docs/drafting.md."""

from pydantic import BaseModel, NonNegativeInt


class Drafting(BaseModel):
    most_tokens: NonNegativeInt = 0  # guessed in one call; 0 if it doesn't draft
    left_out: str | None = None  # why not, where the export was free to

    def described(self) -> str:
        if self.most_tokens:
            return f"on, up to {self.most_tokens} tokens at a time"
        return f"off, as {self.left_out}" if self.left_out else "off"
