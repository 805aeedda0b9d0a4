"""`--write xmp`, as exiftool reads it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

requires_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")


def write_tags(file, *assignments):
    subprocess.run(["exiftool", "-quiet", "-overwrite_original", *assignments, file], check=True)


def read_tags(file):
    return json.loads(subprocess.check_output(["exiftool", "-json", "-XMP:all", "-validate", file]))[0]


def create_packet(attributes="", content=""):
    return f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about=""
xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
photoshop:City="Köln" {attributes}>{content}</rdf:Description></rdf:RDF></x:xmpmeta>"""


@requires_exiftool
def test_new_sidecar_starts_from_embedded_metadata(photos, run_cli):
    write_tags(
        photos / "a.jpg",
        *("-XMP:Rating=4", "-XMP:Subject=Dog", "-IPTC:Keywords=Été", "-IPTC:City=Köln"),
        *("-charset", "exif=latin", "-EXIF:Copyright=© Zoë", "-EXIF:DateTimeOriginal=2020:01:02 10:00:00"),
    )
    run_cli("caption", photos, "--write", "xmp")
    tags = read_tags(photos / "a.jpg.xmp")
    expected = {"Rating": 4, "Subject": ["Dog", "Été"], "City": "Köln", "Rights": "© Zoë", "Validate": "OK"}
    assert {name: tags[name] for name in expected} == expected
    assert tags["Description"] == "Draft of a."
    assert "DateTimeOriginal" not in tags
    assert not (photos / ".cutline-history.jsonl").exists()


@requires_exiftool
def test_latin_1_iptc_caption_is_copied(photos, run_cli):
    write_tags(photos / "a.jpg", "-IPTC:Caption-Abstract=Café")
    assert b"Caf\xe9" in (photos / "a.jpg").read_bytes()
    assert run_cli("caption", photos, "--write", "xmp", "--write", "txt").exit_code == 0
    assert [(photos / name).read_text() for name in ("a.txt", "b.txt")] == ["Café\n", "Draft of b.\n"]


@requires_exiftool
@pytest.mark.parametrize(
    ("assignment", "is_regenerated"),
    [("-Rating=5", True), ("-AltTextAccessibility=Mine.", False), ("-Description-de=Oma", False)],
)
def test_provenance_survives_other_programs(photos, run_cli, assignment, is_regenerated):
    run_cli("caption", photos / "a.jpg", "--write", "xmp")
    write_tags(photos / "a.jpg.xmp", assignment)
    result = run_cli("caption", photos / "a.jpg", "--write", "xmp", "--regenerate")
    assert result.captioned_names == ["a.jpg"] * is_regenerated


@requires_exiftool
def test_language_twin_is_updated_and_restored(photos, run_cli):
    sidecar = photos / "a.xmp"
    sidecar.write_text(create_packet())
    write_tags(sidecar, "-Description=Mine.", "-Description-en-US=Mine.", "-Description-de=Meins.")
    names = ("Description", "Description-en-US", "Description-de", "Rating")
    run_cli("caption", photos, "--write", "xmp", "--overwrite")
    assert list(map(read_tags(sidecar).get, names)) == ["Draft of a.", "Draft of a.", "Meins.", None]
    write_tags(sidecar, "-Rating=2")
    run_cli("edit", photos, "--undo", "--write")
    assert list(map(read_tags(sidecar).get, names)) == ["Mine.", "Mine.", "Meins.", 2]


@requires_exiftool
def test_embedded_description_stays_visible_unless_overwritten(photos, run_cli):
    image = photos / "a.jpg"
    run_cli("caption", image, "--write", "xmp")
    write_tags(image, "-XMP:Description=Mine.")
    (photos / "a.txt").write_text("tag, other tag")
    sidecar = photos / "a.jpg.xmp"
    run_cli("caption", image, "--write", "xmp")
    assert read_tags(sidecar)["Description"] == "Mine."
    run_cli("caption", image, "--write", "xmp", "--overwrite")
    run_cli("caption", image, "--write", "xmp")
    assert read_tags(sidecar)["Description"] == "Draft of a."
    run_cli("edit", image, "--undo", "--write")
    assert read_tags(sidecar)["Description"] == "Mine."


@pytest.mark.parametrize(
    ("attributes", "raw_name", "belongs_to_jpeg"),
    [
        ('photoshop:SidecarForExtension="CR2"', None, False),
        ('photoshop:SidecarForExtension="JPG"', "a.CR2", True),
        ("", "a.NEF", False),
    ],
)
def test_sidecar_of_raw_file_is_left_alone(photos, run_cli, attributes, raw_name, belongs_to_jpeg):
    (photos / "a.xmp").write_text(create_packet(attributes))
    if raw_name:
        (photos / raw_name).touch()
    run_cli("caption", photos, "--write", "xmp")
    assert ("Draft of a." in (photos / "a.xmp").read_text()) == belongs_to_jpeg
    assert (photos / "a.jpg.xmp").exists() != belongs_to_jpeg


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-16-le"])
def test_utf_16_sidecar_is_merged(photos, run_cli, encoding):
    header = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
    (photos / "a.xmp").write_bytes((header + create_packet()).encode(encoding))
    assert run_cli("caption", photos, "--write", "xmp").exit_code == 0
    assert all(text in (photos / "a.xmp").read_text() for text in ("Köln", "Draft of a."))


@pytest.mark.parametrize(
    ("description", "is_filler"),
    [
        *(
            (text, True)
            for text in ("KODAK Digital Still Camera", "hdr", "_cuva", "IMG_0042.JPG", "sdr_vivid")
        ),
        *((text, False) for text in ("Dave", "Grandma with her digital camera", "HDR of the harbour")),
    ],
)
def test_camera_filler_is_not_a_caption(create_images, run_cli, description, is_filler):
    exif = Image.Exif()
    exif[0x010E] = description
    create_images("a.jpg", exif=exif)
    run_cli("caption", "a.jpg", "--write", "xmp", "--write", "txt")
    assert Path("a.txt").read_text().strip() == ("Draft of a." if is_filler else description)


@requires_exiftool
@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("Description", ["Bob in Paris", "Draft of a."]),
        ("AltTextAccessibility", ["Draft of a.", "Bob in Paris"]),
    ],
)
def test_edit_changes_only_field_that_holds_caption(photos, run_cli, field, expected):
    run_cli("caption", photos, "--write", "xmp")
    write_tags(photos / "a.jpg.xmp", f"-XMP:{field}=Bob in Rome")
    run_cli("edit", photos, "--replace", "Rome", "Paris", "--write")
    tags = read_tags(photos / "a.jpg.xmp")
    assert [tags["Description"], tags["AltTextAccessibility"]] == expected
    assert "a.jpg\tBob in Paris\n" in run_cli("caption", photos, "--write", "xmp", "--regenerate").stdout


def test_description_gets_every_line_of_text_sidecar(photos, run_cli):
    (photos / "a.txt").write_text("Bob and Ann\nat the lake\n")
    run_cli("caption", photos, "--write", "xmp")
    assert "at the lake" in (photos / "a.jpg.xmp").read_text()


@requires_exiftool
def test_overwrite_supersedes_embedded_description_in_unknown_encoding(photos, run_cli):
    write_tags(photos / "a.jpg", "-charset", "iptc=cyrillic", "-IPTC:Caption-Abstract=Бабушка на даче")
    arguments = ["caption", photos / "a.jpg", "--write", "xmp"]
    assert run_cli(*arguments).exit_code == 1
    assert run_cli(*arguments, "--overwrite").exit_code == 0
    assert "Draft of a." in run_cli(*arguments).stdout
