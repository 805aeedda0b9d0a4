"""The key with which the page encrypts what it stores in the browser."""

import hashlib
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cutline.errors import CutlineError
from cutline.utils.filesystem import lock_file, replace_atomically

_KEY_BYTE_COUNT = 32
_NONCE_BYTE_COUNT = 12


@dataclass(frozen=True)
class StorageKey:
    """An AES-256-GCM key. An encrypted message is the nonce, then the ciphertext, as in page/cipher.js."""

    secret: bytes = field(repr=False)

    @property
    def key_id(self) -> str:
        """A public identifier, which keeps the records of different keys apart."""
        return hashlib.sha256(self.secret).hexdigest()[:12]

    def encrypt_message(self, plaintext: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTE_COUNT)
        return nonce + AESGCM(self.secret).encrypt(nonce, plaintext, None)

    def decrypt_message(self, message: bytes) -> bytes:
        try:
            return AESGCM(self.secret).decrypt(message[:_NONCE_BYTE_COUNT], message[_NONCE_BYTE_COUNT:], None)
        except (InvalidTag, ValueError) as error:
            raise CutlineError(
                f"the message is damaged, or was not encrypted with key {self.key_id}"
            ) from error


def load_storage_key() -> StorageKey:
    """Read the key from `$CUTLINE_DATA` or the user's data directory. Create it if there is none."""
    directory = Path(os.environ.get("CUTLINE_DATA") or platformdirs.user_data_dir("cutline"))
    path = directory / "page-storage.key"
    try:
        if not path.exists():
            _create_key_file(path)
        secret = path.read_bytes()
    except OSError as error:
        raise CutlineError(
            f"{path}: cannot read or create the storage key: {error.strerror}. "
            "Set CUTLINE_DATA to a writable directory."
        ) from error
    if len(secret) != _KEY_BYTE_COUNT:
        raise CutlineError(
            f"{path}: the storage key has {len(secret)} bytes, expected {_KEY_BYTE_COUNT}. "
            "Restore the file from a backup, or delete it to create a new key."
        )
    return StorageKey(secret)


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_file(path):
        if path.exists():  # Another request or server created it first.
            return
        with replace_atomically(path) as temporary_path:
            temporary_path.touch(mode=0o600)
            with temporary_path.open("wb") as file:
                file.write(secrets.token_bytes(_KEY_BYTE_COUNT))
                file.flush()
                os.fsync(file.fileno())
