import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from PIL import Image
from tiny_model import create_random_image


def test_text_sidecars_use_extension_and_prefix(photos, caption):
    create_random_image(3).save(photos / "a.v2.jpg")
    (photos / "bad.jpg").touch()
    rows = caption(
        photos, "--write", "txt", "--extension", ".caption", "--prefix", "sks,", "--format", "jsonl"
    ).rows
    assert sorted(file.name for file in photos.rglob("*.caption")) == [
        "a.caption",
        "a.v2.caption",
        "b.caption",
        "c.caption",
    ]
    assert (photos / "a.caption").read_bytes() == f"sks, {rows[0]['caption']}\n".encode()


def test_person_sidecar_is_kept_without_overwrite(photos, caption):
    (photos / "a.txt").write_bytes(person_content := "Mémé".encode("cp1252"))
    (photos / "b.txt").write_text("\n")
    result = caption(photos, "--write", "txt")
    assert (result.computed, (photos / "a.txt").read_bytes()) == (2, person_content)
    assert "1 already had a caption" in result.stderr
    assert caption(photos, "--write", "txt").computed == 0
    assert caption(photos, "--write", "txt", "--overwrite").computed == 3
    assert (photos / "a.txt").read_bytes() != person_content


def test_sidecar_collision_is_reported_before_writing(photos, caption):
    create_random_image(3).save(photos / "trip/c.png")
    result = caption(photos, "--write", "txt")
    assert (result.exit_code, list(photos.rglob("*.txt"))) == (2, [])
    assert "photos/trip/c.jpg and photos/trip/c.png would share photos/trip/c.txt" in result.stderr


def test_unusable_sidecar_fails_only_its_image(photos, caption):
    (photos / "a.txt").mkdir()
    result = caption(photos, "--write", "txt")
    assert (result.exit_code, result.computed) == (1, 2)


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_metadata_keeps_the_rows_that_are_there(photos, caption):
    person_content = '{"text":"Mine",  "file_name":"./a.jpg"}\n'
    rest = (
        '\n{"file_name": "gone.jpg", "text": "Gone"}\n{"file_name": "trip\\\\c.jpg", "text": "", "stars": 5}'
    )
    (file := photos / "metadata.jsonl").write_bytes(f"\ufeff{person_content}{rest}".encode())
    result = caption(photos, "--write", "metadata", "--format", "jsonl")
    assert result.computed == 2
    assert file.read_bytes().startswith(person_content.encode())
    assert read_rows(file)[1:] == [
        {"file_name": "gone.jpg", "text": "Gone"},
        {"file_name": "trip\\c.jpg", "text": result.rows[2]["caption"], "stars": 5},
        {"file_name": "b.png", "text": result.rows[1]["caption"]},
    ]
    caption(photos, "--write", "metadata", "--overwrite")
    assert [row["text"] == "Mine" for row in read_rows(file)] == [False] * 4


def test_subdirectory_metadata_file_is_used(photos, caption):
    (photos / "trip/metadata.jsonl").touch()
    caption(photos, "--write", "metadata")
    assert [row["file_name"] for row in read_rows(photos / "metadata.jsonl")] == ["a.jpg", "b.png"]
    assert [row["file_name"] for row in read_rows(photos / "trip/metadata.jsonl")] == ["c.jpg"]


def test_parent_metadata_counts_for_single_file(photos, caption):
    (photos / "metadata.jsonl").write_text('{"file_name": "trip/c.jpg", "text": "Mine"}\n')
    assert caption(photos / "trip/c.jpg", "--write", "metadata").computed == 0
    assert not (photos / "trip/metadata.jsonl").exists()


def test_damaged_metadata_is_left_alone(photos, caption):
    (photos / "metadata.jsonl").write_text(damaged := '{"file_name": "a.jpg"}\n{"file_na')
    result = caption(photos, "--write", "metadata")
    assert (result.exit_code, (photos / "metadata.jsonl").read_text()) == (2, damaged)
    assert "metadata.jsonl, line 2" in result.stderr


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.parquet"])
def test_metadata_is_not_written_beside_another_format(photos, caption, name):
    (photos / name).touch()
    result = caption(photos, "--write", "metadata")
    assert (result.exit_code, name in result.stderr) == (2, True)


def create_packet(content=""):
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
  xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:darktable="http://darktable.sf.net/"
  xmlns:own="http://example.org/own/" xmp:Rating="4" own:note="é &amp; x">
  <darktable:history><rdf:Seq><rdf:li darktable:operation="crop"/></rdf:Seq></darktable:history>{content}
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()


PACKET_WITH_DESCRIPTION = create_packet(
    '<dc:description><rdf:Alt><rdf:li xml:lang="de">Oma</rdf:li></rdf:Alt></dc:description>'
)


def read_language_texts(file, name):
    return [item.text for item in ElementTree.parse(file).iterfind(f".//{{*}}{name}//{{*}}li")]


@pytest.mark.parametrize("name", ["a.xmp", "a.jpg.xmp", "a.XMP"])
def test_xmp_is_merged_into_a_sidecar_of_either_naming(photos, caption, name):
    (photos / name).write_bytes(create_packet())
    photo = (photos / "a.jpg").read_bytes()
    rows = caption(photos, "--write", "xmp", "--prefix", "<é&>", "--format", "jsonl").rows
    assert {file.name for file in photos.glob("*.[xX]*")} == {name, "b.png.xmp"}
    for field in ("description", "AltTextAccessibility"):
        assert read_language_texts(photos / name, field) == [f"<é&> {rows[0]['caption']}"]
    for kept in ('xmp:Rating="4"', 'own:note="é &amp; x"', 'darktable:operation="crop"'):
        assert kept in (photos / name).read_text()
    assert (photos / "a.jpg").read_bytes() == photo
    assert caption(photos, "--write", "xmp").computed == 0


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
def test_exiftool_reads_our_xmp(photos, caption):
    (photos / "a.xmp").write_bytes(create_packet())
    rows = caption(photos, "--write", "xmp", "--format", "jsonl").rows
    command = ["exiftool", "-json", "-G1", "-XMP:all", "-validate", photos / "a.xmp", photos / "b.png.xmp"]
    merged, new = json.loads(subprocess.check_output(command))
    for tags, row in ((merged, rows[0]), (new, rows[1])):
        assert tags["XMP-dc:Description"] == tags["XMP-iptcCore:AltTextAccessibility"] == row["caption"]
    assert (merged["XMP-xmp:Rating"], new["ExifTool:Validate"]) == (4, "OK")


def test_descriptions_that_people_wrote_are_kept(photos, caption):
    def create_exif(text):
        exif = Image.Exif()
        exif[0x010E] = text
        return exif

    (photos / "b.xmp").write_bytes(PACKET_WITH_DESCRIPTION)
    create_random_image(0).save(photos / "in-xmp.jpg", xmp=PACKET_WITH_DESCRIPTION)
    create_random_image(0).save(
        photos / "in-exif.jpg", exif=create_exif("Grandma with her first digital camera")
    )
    create_random_image(0).save(photos / "camera.jpg", exif=create_exif("OLYMPUS DIGITAL CAMERA         "))
    caption(photos, "--write", "xmp")
    assert {file.name for file in photos.glob("*.xmp")} == {"a.jpg.xmp", "b.xmp", "camera.jpg.xmp"}
    assert (photos / "b.xmp").read_bytes() == PACKET_WITH_DESCRIPTION

    rows = caption(photos / "b.png", "--write", "xmp", "--overwrite", "--format", "jsonl").rows
    assert read_language_texts(photos / "b.xmp", "description") == [rows[0]["caption"], "Oma"]


def test_tiff_description_counts_and_is_updated(photos, caption):
    (file := photos / "a.xmp").write_bytes(
        create_packet(
            '<tiff:ImageDescription xmlns:tiff="http://ns.adobe.com/tiff/1.0/">'
            '<rdf:Alt><rdf:li xml:lang="x-default">Mine</rdf:li></rdf:Alt></tiff:ImageDescription>'
        )
    )
    assert caption(photos / "a.jpg", "--write", "xmp").computed == 0
    caption(photos / "a.jpg", "--write", "xmp", "--overwrite")
    assert (
        read_language_texts(file, "ImageDescription") == read_language_texts(file, "description") != ["Mine"]
    )


@pytest.mark.parametrize(
    ("phrase", "expected_count"), [("A dog runs home.", 14), ("Dr. Lee waves at us.", 11), ("dog", 62)]
)
def test_alt_text_keeps_to_iptcs_limit(photos, caption, phrase, expected_count):
    (photos / "a.txt").write_text(text := " ".join([phrase] * 70))
    caption(photos / "a.jpg", "--write", "txt", "--write", "xmp")
    assert read_language_texts(photos / "a.jpg.xmp", "description") == [text]
    assert read_language_texts(photos / "a.jpg.xmp", "AltTextAccessibility") == [
        " ".join([phrase] * expected_count)
    ]


@pytest.mark.parametrize(
    "content",
    [
        create_packet().replace(b"x:xmpmeta", b"x:xml_doc"),
        create_packet().partition(b'ns:meta/">')[2].removesuffix(b"</x:xmpmeta>"),
        b'<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>' + create_packet().partition(b"?>")[2],
        b"\xef\xbb\xbf" + create_packet(),
    ],
    ids=["icloudpd", "bare", "xpacket", "bom"],
)
def test_xmp_is_merged_whatever_wraps_it(photos, caption, content):
    (file := photos / "a.xmp").write_bytes(content)
    assert caption(photos / "a.jpg", "--write", "xmp").exit_code == 0
    assert read_language_texts(file, "description") and 'own:note="é &amp; x"' in file.read_text()


@pytest.mark.parametrize(
    "damaged",
    [
        create_packet()[:300],
        b"notes",
        b"<notes>Mine<!-- <rdf:RDF --></notes>",
        create_packet("<xmp:Rating>3</xmp:Rating>"),
        create_packet().replace(b"</rdf:RDF>", b"</rdf:RDF><notes>Mine</notes>"),
        create_packet().replace(b"</rdf:RDF>", b'<cc:Work xmlns:cc="urn:cc" cc:by="Me"/></rdf:RDF>'),
    ],
    ids=["cut", "text", "other XML", "twice", "beside", "typed"],
)
def test_damaged_xmp_is_never_replaced(photos, caption, damaged):
    (photos / "a.xmp").write_bytes(damaged)
    result = caption(photos, "--write", "xmp", "--overwrite")
    assert (result.exit_code, result.computed, (photos / "a.xmp").read_bytes()) == (1, 2, damaged)
    assert "a.xmp is not XMP that can be merged" in result.stderr


def test_both_of_an_images_xmp_sidecars_get_the_caption(photos, caption):
    for name in ("a.xmp", "a.jpg.xmp"):
        (photos / name).write_bytes(create_packet())
    caption(photos, "--write", "xmp")
    assert (
        read_language_texts(photos / "a.xmp", "description")
        == read_language_texts(photos / "a.jpg.xmp", "description")
        != []
    )


def test_person_caption_is_copied_to_other_formats(photos, caption):
    (photos / "a.txt").write_text("Mine")
    (photos / "b.txt").write_bytes("Mémé".encode("cp1252"))
    result = caption(photos, "--write", "txt", "--write", "metadata", "--write", "xmp")
    assert (result.computed, result.exit_code) == (1, 0)
    assert read_rows(photos / "metadata.jsonl")[0] == {"file_name": "a.jpg", "text": "Mine"}
    assert read_language_texts(photos / "a.jpg.xmp", "description") == ["Mine"]
    assert read_rows(photos / "metadata.jsonl")[1] == {"file_name": "b.png", "text": "Mémé"}


def test_metadata_rows_count_however_they_spell_the_file(photos, caption):
    create_random_image(0).save(photos / "e\u0301te\u0301.jpg")
    rows = [
        {"file_name": "\u00e9t\u00e9.jpg", "text": "Mine"},
        {"file_name": str((photos / "a.jpg").absolute()), "text": "Mine"},
        {"file_name": "b.png", "caption": "Mine"},
        {"file_name": "b.png", "caption": "Mine too"},
    ]
    (file := photos / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert caption(photos, "--write", "metadata").computed == 1
    caption(photos, "--write", "metadata", "--overwrite")
    assert ("Mine" in file.read_text(), len(read_rows(file))) == (False, 5)


def test_collision_with_image_outside_run_is_refused(photos, caption):
    create_random_image(3).save(photos / "a.png")
    assert caption(photos / "a.png", "--write", "txt").exit_code == 2


def test_wildcard_inputs_skip_sidecars(photos, caption):
    caption(photos, "--write", "txt", "--write", "metadata")
    result = caption(*photos.iterdir(), "--write", "txt")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 3)


def test_orphan_sidecar_does_not_hide_missing_image(photos, caption):
    (photos / "gone.txt").write_text("Mine")
    assert caption(photos / "a.jpg", photos / "gone.jpg", "--write", "txt").exit_code == 1


def test_binary_file_is_never_replaced(photos, caption):
    (photos / "a.mov").write_bytes(video := b"\0\0\0\x14ftyp")
    assert caption(photos, "--write", "txt", "--extension", "mov", "--overwrite").exit_code == 1
    assert (photos / "a.mov").read_bytes() == video


def test_unusual_names_fail_only_their_image(photos, caption):
    for name in ("caf\udce9.jpg", "n" * 250 + ".jpg"):
        create_random_image(0).save(photos / name)
    (photos / "a.txt").symlink_to("a.txt")
    assert caption(photos, "--write", "xmp", "--write", "txt").exit_code == 1
    assert {file.name for file in photos.rglob("*.xmp")} == {"b.png.xmp", "c.jpg.xmp", "caf\udce9.jpg.xmp"}
