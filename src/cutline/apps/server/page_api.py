"""Endpoints that only the page uses: the encryption of its storage, and the images of its download."""

import base64
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Response, UploadFile

from cutline.apps.server.image_metadata import strip_metadata
from cutline.apps.server.service import RequestContextDependency
from cutline.apps.server.storage_key import StorageKey, load_storage_key

router = APIRouter(include_in_schema=False)

_BINARY_MEDIA_TYPE = "application/octet-stream"


@router.post("/storage/key")
def get_storage_key() -> dict[str, str]:
    """A POST, since a browser caches the response to a GET, where a later page of the origin can read it."""
    key = load_storage_key()
    return {"key_id": key.key_id, "secret": base64.b64encode(key.secret).decode()}


@router.post("/storage/encrypt")
def encrypt_upload(content: UploadFile, key_id: Annotated[str, Form()]) -> Response:
    """For a page without WebCrypto, which browsers disable over plain HTTP except on loopback."""
    message = _load_expected_key(key_id).encrypt_message(content.file.read())
    return Response(message, media_type=_BINARY_MEDIA_TYPE)


@router.post("/storage/decrypt")
def decrypt_upload(content: UploadFile, key_id: Annotated[str, Form()]) -> Response:
    plaintext = _load_expected_key(key_id).decrypt_message(content.file.read())
    return Response(plaintext, media_type=_BINARY_MEDIA_TYPE)


@router.post("/strip-metadata")
async def strip_upload_metadata(image: UploadFile, context: RequestContextDependency) -> Response:
    """The media type is image/png if the image was re-encoded."""
    content = await image.read()
    stripped = await context.run_on_loader_thread(lambda: strip_metadata(content))
    return Response(stripped.content, media_type="image/png" if stripped.is_reencoded else _BINARY_MEDIA_TYPE)


def _load_expected_key(key_id: str) -> StorageKey:
    key = load_storage_key()
    if key.key_id != key_id:
        raise HTTPException(409, f"the server's storage key has changed from {key_id} to {key.key_id}")
    return key
