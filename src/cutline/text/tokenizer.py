"""The interface that decoding needs from a word-level or subword tokenizer."""

from collections.abc import Sequence, Set
from typing import Protocol


class Tokenizer(Protocol):
    @property
    def eos_token_id(self) -> int:
        """The id of the token that ends a caption."""

    @property
    def special_token_ids(self) -> Set[int]:
        """The ids that must never be generated. Excludes `eos_token_id`."""

    def __len__(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a caption that begins with `text`."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return text with correct word boundaries, on which word-level constraints are checked."""
