"""Read XMP sidecars and the metadata embedded in a photo, through Exiv2. A photo is never written."""

import os
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from cutline.data.readers.text_io import decode_text
from cutline.errors import CutlineError, ImageError
from cutline.utils.filesystem import read_optional_bytes

try:
    import exiv2 as exiv2  # Other modules import it from here, for the message below.
except ImportError as error:
    raise CutlineError("XMP needs Cutline's xmp extra, which is: pip install exiv2") from error

_KEYWORDS_KEY = "Xmp.dc.subject"
_OWNER_EXTENSION_KEY = "Xmp.photoshop.SidecarForExtension"
_RAW_EXTENSIONS = (
    "3fr", "arw", "cr2", "cr3", "crw", "erf", "iiq", "mrw", "nef", "nrw",
    "orf", "pef", "raf", "raw", "rw2", "rwl", "sr2", "srw", "x3f",
)  # fmt: skip
# Dates are left out: EXIF has no time zone, and a date in a sidecar would override the photo's.
_EXIF_TO_XMP_KEYS = {
    "Exif.Image.Artist": "Xmp.dc.creator",
    "Exif.Image.Copyright": "Xmp.dc.rights",
    "Exif.Image.Rating": "Xmp.xmp.Rating",
    "Exif.Image.XPTitle": "Xmp.dc.title",
}

_PACKET_HEADER = '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>'
_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"

exiv2.LogMsg.setLevel(exiv2.LogMsg.Level.mute)
exiv2.XmpProperties.registerNs("urn:cutline:xmp:1/", "cutline")


def find_sidecar_paths(image: Path) -> list[Path]:
    """Return the image's sidecars, as darktable and as Lightroom name them, or else the one to create."""
    full_names = [image.with_name(image.name + suffix) for suffix in (".xmp", ".XMP")]
    stem_names = [image.with_suffix(suffix) for suffix in (".xmp", ".XMP")]
    paths = [path for path in full_names if os.path.exists(path)][:1]  # noqa: PTH110 - this never raises
    paths += [path for path in stem_names if os.path.exists(path) and _is_sidecar_of_image(path, image)][:1]  # noqa: PTH110
    return paths or full_names[:1]


def _is_sidecar_of_image(sidecar: Path, image: Path) -> bool:
    """`a.xmp` belongs to the file type that it declares, or else to a RAW file of the same stem."""
    with suppress(ImageError, OSError):
        data = parse_packet(sidecar.read_bytes(), sidecar, image)
        if _OWNER_EXTENSION_KEY in data:
            owner_suffix = f".{data[_OWNER_EXTENSION_KEY].toString()}".lower()
            return owner_suffix.replace(".jpeg", ".jpg") == image.suffix.lower().replace(".jpeg", ".jpg")
    extensions = [*_RAW_EXTENSIONS, *map(str.upper, _RAW_EXTENSIONS)]
    return not any(image.with_suffix(f".{extension}").exists() for extension in extensions)


def parse_packet(content: bytes, sidecar: Path, image: Path) -> exiv2.XmpData:
    """Parse a sidecar's `content`. Raise `ImageError` if writing the result back would lose part of it."""
    if not content.strip():
        return exiv2.XmpData()
    with suppress(exiv2.Exiv2Error, ElementTree.ParseError, ValueError, LookupError):
        packet = ElementTree.canonicalize(content.lstrip())  # The XML parser detects the encoding.
        property_count = _count_properties(packet)
        if property_count is not None:
            # Exiv2 recognizes XMP by the packet header, which the standard leaves optional.
            opened = exiv2.ImageFactory.open((_PACKET_HEADER + packet).encode())
            opened.readMetadata()
            if len(opened.xmpData()) or not property_count:  # Exiv2 reads a damaged packet as empty.
                return opened.xmpData()
    raise ImageError(
        str(image), f"its sidecar {sidecar.name} is not XMP that can be merged, and is left alone"
    )


def _count_properties(packet: str) -> int | None:
    """Return None if the packet holds elements other than `rdf:Description`, which Exiv2 would drop."""
    root = ElementTree.fromstring(packet)
    if root.tag != f"{_RDF}RDF":
        if (root.text or "").strip() or [child.tag for child in root] != [f"{_RDF}RDF"]:
            return 0 if root.tag.endswith("}xmpmeta") and not len(root) else None
        [root] = root
    if any(child.tag != f"{_RDF}Description" for child in root):
        return None
    return sum(len(child) + sum(not name.endswith("about") for name in child.attrib) for child in root)


def open_embedded_metadata(image: Path) -> exiv2.Image:
    """Return the photo's metadata, which is empty if Exiv2 cannot read it."""
    name = str(image.absolute())
    with suppress(exiv2.Exiv2Error):  # The image loader decides what is an image.
        # Exiv2 can open a file by name only if the name is valid Unicode.
        opened = exiv2.ImageFactory.open(name if name.isprintable() else image.read_bytes())
        opened.readMetadata()
        return opened
    return exiv2.ImageFactory.create(exiv2.ImageType.xmp)


def read_legacy_text(data: exiv2.ExifData | exiv2.IptcData, key: str) -> str:
    """Return an EXIF or IPTC field, which older programs write in Latin-1. Raises if it is not text."""
    if key not in data:
        return ""
    return decode_text(data[key].print().encode(errors="surrogateescape").strip(b"\0 "))


def convert_embedded_metadata(image: Path) -> exiv2.XmpData:
    """Return as XMP the photo's own XMP, its IPTC, and the credit, title, rating and keywords of its EXIF."""
    embedded = open_embedded_metadata(image)
    converter = exiv2.ImageFactory.create(exiv2.ImageType.xmp)
    converter.setIptcData(embedded.iptcData())
    converter.writeMetadata()
    converted = converter.xmpData()
    data = embedded.xmpData()
    keywords = _get_keywords(data) + _get_keywords(converted)
    for datum in converted:
        if datum.key() not in data:
            data.add(datum)
    with suppress(CutlineError):
        keywords += read_legacy_text(embedded.exifData(), "Exif.Image.XPKeywords").split(";")
    for exif_key, xmp_key in _EXIF_TO_XMP_KEYS.items():
        with suppress(CutlineError):
            text = read_legacy_text(embedded.exifData(), exif_key)
            if text and xmp_key not in data:
                data[xmp_key] = text
    if any(keywords):
        unique_keywords = list(dict.fromkeys(filter(None, keywords)))
        data[_KEYWORDS_KEY] = exiv2.XmpArrayValue(unique_keywords, exiv2.TypeId.xmpBag)
    return data


def read_tags(image: Path) -> list[str]:
    """Return the keywords in a photo's sidecars and its own XMP. Of "Animals|Dog", that is the last part."""
    sources = [parse_packet(read_optional_bytes(path), path, image) for path in find_sidecar_paths(image)]
    sources.append(open_embedded_metadata(image).xmpData())
    tags = [keyword.rpartition("|")[2].strip() for data in sources for keyword in _get_keywords(data)]
    # Photo libraries capitalize every tag, which a sentence would not.
    words = [tag.lower() if tag[1:].islower() else tag for tag in tags]
    return list(dict.fromkeys(filter(None, words)))


def _get_keywords(data: exiv2.XmpData) -> list[str]:
    if _KEYWORDS_KEY not in data:
        return []
    value = data[_KEYWORDS_KEY].value()
    return list(value) if isinstance(value, exiv2.XmpArrayValue) else [str(value)]
