"""Captions in XMP sidecars, with their provenance, and descriptions embedded in a photo."""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from cutline.data import xmp
from cutline.data.caption_store.provenance import Provenance, compute_text_digest, resolve_provenance
from cutline.data.caption_store.stored_caption import StoredCaption, TextTransform, clean_texts
from cutline.data.xmp import exiv2
from cutline.errors import CutlineError, ImageError
from cutline.text.sentences import find_multilingual_sentence_ends
from cutline.utils.filesystem import read_optional_bytes, write_atomically

# Screen readers are meant to use the alt text, but photo libraries show the description.
_DESCRIPTION_KEY = "Xmp.dc.description"
_TIFF_DESCRIPTION_KEY = "Xmp.tiff.ImageDescription"  # Where it exists, Immich shows it instead.
_ALT_TEXT_KEY = "Xmp.iptc.AltTextAccessibility"
_DESCRIPTION_KEYS = (_DESCRIPTION_KEY, _TIFF_DESCRIPTION_KEY)
_TEXT_KEYS = (*_DESCRIPTION_KEYS, _ALT_TEXT_KEY)
_PROVENANCE_KEY = "Xmp.cutline.Provenance"
_FIELD_DIGESTS_KEY = "Xmp.cutline.FieldDigests"  # Of each text as Cutline left it, so that any edit shows.
_DEFAULT_LANGUAGE = "x-default"
_EMPTY_PACKET = '<x:xmpmeta xmlns:x="adobe:ns:meta/"/>\n'
_MAX_ALT_TEXT_LENGTH = 250  # Characters, by IPTC's standard.

# What cameras and phones put in the description when nobody has written one.
_CAMERA_PLACEHOLDER_PATTERN = re.compile(
    r"""
    (?:[A-Z][\w.-]*\ ){0,3}(?:DIGITAL|Digital)\ (?:STILL\ |Still\ |VIDEO\ |Video\ )?(?:CAMERA|Camera)
    | SONY\ DSC | SAMSUNG(?:\ CSC|\ CAMERA\ PICTURES)? | <(?:Digimax|Samsung|SAMSUNG|VLUU|KENOX)[^<>]*>
    | DCIM[\\/]\S* | (?:IMG|DSC[FN]?|DJI|GOPR|PXL|PICT)[_-]?\d[\d_]*(?:\.\w{3,4})?
    | Exif_JPEG_\w+ | (?i:default) | binary\ comment
    | _?(?:cuva|r?hdr(?:pl)?|sdr|dav|cof|oznor|ozedf|mde|mmt|nor|ptr|btr|btf|fbt|bty|smacap|vivi)(?:_\w+)?
    """,
    re.VERBOSE,
)

XmpFields = dict[str, dict[str, str]]
"""By XMP key, the text in each language."""


def read_xmp_captions(image: Path) -> list[StoredCaption]:
    """Return the image's sidecars, then its embedded description, which a sidecar's would hide."""
    sidecars = [XmpSidecar(image, path) for path in xmp.find_sidecar_paths(image)]
    return [*sidecars, _read_embedded_caption(image)]


class XmpSidecar(StoredCaption):
    is_writable = True

    def __init__(self, image: Path, file: Path) -> None:
        super().__init__(image, file, "xmp")
        try:
            self._content = read_optional_bytes(file)
            self._data = xmp.parse_packet(self._content, file, image)
        except ImageError as error:
            self.error = error.reason
        except OSError as error:
            self.error = f"{file}: {error.strerror}"
        else:
            self.texts, self.provenance = _read_caption(self._data)
            if self._content.strip():
                self.raw_value = _read_fields(self._data, (*_TEXT_KEYS, _PROVENANCE_KEY, _FIELD_DIGESTS_KEY))

    def format_texts(self, texts: Sequence[str]) -> tuple[str, ...]:
        return clean_texts(texts)[:1]

    def write(self, texts: Sequence[str], provenance: Provenance) -> None:
        [text] = texts
        # digiKam ignores the photo's own XMP once there is a sidecar, so a new one starts from it.
        data = self._data if self._content.strip() else xmp.convert_embedded_metadata(self.image)
        fields = _read_fields(data, _TEXT_KEYS)
        new_texts = {_DESCRIPTION_KEY: text, _ALT_TEXT_KEY: _shorten_alt_text(text)}
        if _TIFF_DESCRIPTION_KEY in fields:
            new_texts[_TIFF_DESCRIPTION_KEY] = text
        for key, new_text in new_texts.items():
            fields[key] = _replace_default_text(fields.get(key, {}), new_text)
        self._save_fields(data, _add_provenance(fields, text, provenance))

    def edit_texts(self, transform: TextTransform, provenance: Provenance) -> None:
        """Change the fields that hold the caption. A separately written alt text or translation stays."""
        [old_text] = self.texts
        [text] = self.transform_texts(transform)
        fields = _read_fields(self._data, _TEXT_KEYS)
        is_description = old_text in _list_descriptions(_read_fields(self._data, _DESCRIPTION_KEYS))
        for key, languages in fields.items():
            new_texts = {old_text: text}
            if key == _ALT_TEXT_KEY and is_description:
                new_texts = dict.fromkeys([old_text, _shorten_alt_text(old_text)], _shorten_alt_text(text))
            for language, field_text in languages.items():
                languages[language] = new_texts.get(field_text.strip(), field_text)
        self._save_fields(self._data, _add_provenance(fields, text, provenance))

    def restore_value(self, raw_value: XmpFields | None) -> None:
        if raw_value is None:  # Other programs may have added to the new sidecar, so it stays.
            raw_value = _read_fields(xmp.convert_embedded_metadata(self.image), _TEXT_KEYS)
        self._save_fields(self._data, raw_value)

    def _save_fields(self, data: exiv2.XmpData, fields: XmpFields) -> None:
        for key in (*_TEXT_KEYS, _PROVENANCE_KEY, _FIELD_DIGESTS_KEY):
            if key in data:
                del data[key]
            if key in fields:
                languages = fields[key]
                data[key] = (
                    exiv2.LangAltValue(languages) if key in _TEXT_KEYS else languages[_DEFAULT_LANGUAGE]
                )
        failed, packet = exiv2.XmpParser.encode(data)
        if failed:
            raise ImageError(str(self.image), f"the caption could not be merged into {self.file.name}")
        write_atomically(self.file, packet or _EMPTY_PACKET, self._content)


def _read_embedded_caption(image: Path) -> StoredCaption:
    caption = StoredCaption(image, image, "xmp")
    embedded = xmp.open_embedded_metadata(image)
    caption.texts, caption.provenance = _read_caption(embedded.xmpData())
    for data, key in (
        (embedded.iptcData(), "Iptc.Application2.Caption"),
        (embedded.exifData(), "Exif.Image.ImageDescription"),
    ):
        if caption.texts:
            break
        try:
            caption.texts = _remove_camera_placeholders([xmp.read_legacy_text(data, key)])
        except CutlineError:
            caption.error = f"its description in {key} has an unknown encoding, and a sidecar would hide it"
    return caption


def _read_caption(data: exiv2.XmpData) -> tuple[tuple[str, ...], Provenance]:
    """Return the first text that Cutline did not leave there, or else the description."""
    descriptions = _list_descriptions(_read_fields(data, _TEXT_KEYS))
    records = []
    known_digests = []
    with suppress(ValueError, RecursionError, msgspec.ValidationError):
        if _PROVENANCE_KEY in data and _FIELD_DIGESTS_KEY in data:
            records = [msgspec.convert(json.loads(data[_PROVENANCE_KEY].toString()), Provenance)]
            known_digests = data[_FIELD_DIGESTS_KEY].toString().split()
    edited = [text for text in descriptions if compute_text_digest([text]) not in known_digests]
    texts = (edited or descriptions)[:1]
    return tuple(texts), resolve_provenance(records, texts)


def _add_provenance(fields: XmpFields, text: str, provenance: Provenance) -> XmpFields:
    """Return `fields` with the records that make `_read_caption` return `text` and `provenance`."""
    descriptions = _list_descriptions(fields)
    known_texts = set(descriptions) if descriptions[:1] == [text] else set(descriptions) - {text}
    digests = sorted(compute_text_digest([known_text]) for known_text in known_texts)
    return fields | {
        _FIELD_DIGESTS_KEY: {_DEFAULT_LANGUAGE: " ".join(digests)},
        _PROVENANCE_KEY: {_DEFAULT_LANGUAGE: msgspec.json.encode(provenance).decode()},
    }


def _read_fields(data: exiv2.XmpData, keys: Iterable[str]) -> XmpFields:
    values = {key: data[key].value() for key in keys if key in data}
    return {
        key: dict(value) if isinstance(value, exiv2.LangAltValue) else {_DEFAULT_LANGUAGE: str(value)}
        for key, value in values.items()
    }


def _list_descriptions(fields: XmpFields) -> list[str]:
    texts = []
    for languages in fields.values():
        texts += [languages.get(_DEFAULT_LANGUAGE, ""), *languages.values()]
    return list(_remove_camera_placeholders(texts))


def _remove_camera_placeholders(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(text for text in clean_texts(texts) if not _CAMERA_PLACEHOLDER_PATTERN.fullmatch(text))


def _replace_default_text(languages: dict[str, str], text: str) -> dict[str, str]:
    """XMP repeats the default text under its actual language, so both are replaced. Translations stay."""
    old_text = languages.get(_DEFAULT_LANGUAGE)
    twins = [language for language, translation in languages.items() if translation == old_text]
    return languages | dict.fromkeys([_DEFAULT_LANGUAGE, *twins], text)


def _shorten_alt_text(text: str) -> str:
    """Return as many sentences as fit, or else as many words."""
    if len(text) <= _MAX_ALT_TEXT_LENGTH:
        return text
    sentence_ends = [end for end in find_multilingual_sentence_ends(text) if end <= _MAX_ALT_TEXT_LENGTH]
    return text[: sentence_ends[-1]] if sentence_ends else textwrap.wrap(text, _MAX_ALT_TEXT_LENGTH)[0]
