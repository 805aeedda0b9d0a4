"""The subword tokenizer of a pretrained model."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from cutline.errors import CutlineError, create_missing_files_error


def load_tokenizer(file: Path) -> tokenizers.Tokenizer:
    if not file.is_file():
        raise create_missing_files_error(file.parent, file.name)
    try:
        return tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # The library has no exception type of its own.
        raise CutlineError(f"{file}: not a tokenizer ({error})") from error


class SubwordTokenizer:
    def __init__(self, file: Path, eos_token: str) -> None:
        self._file = file
        self._tokenizer = load_tokenizer(file)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # Special tokens in user text are encoded as text.
        self.eos_token_id = self.get_token_id(eos_token)
        self.special_token_ids = frozenset(self._tokenizer.get_added_tokens_decoder()) - {self.eos_token_id}

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SubwordTokenizer)
            and self._tokenizer.get_vocab() == other._tokenizer.get_vocab()
        )

    def get_token_id(self, token_text: str) -> int:
        token_id: int | None = self._tokenizer.token_to_id(token_text)
        if token_id is None:
            raise CutlineError(f"{self._file}: the vocabulary has no token {token_text}")
        return token_id

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text` with a leading space, because a caption follows a colon."""
        return self.encode_verbatim(f" {text}") if text else []

    def encode_verbatim(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids)).lstrip(" ")
