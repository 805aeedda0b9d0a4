"""Reading tar shards, in `cutline bulk` and in `read_dataset`."""

import gzip
import io
import tarfile
from pathlib import Path

import pytest
from bulk.fake_model import create_tar, read_output_captions, read_rows

from cutline.data.dataset import read_dataset
from cutline.errors import CutlineError

MEMBER_SIZE = 4096  # A header, and content padded to whole blocks.


def create_shard(indices, mode="w"):
    files = {}
    for index in indices:
        files[f"{index:02}.jpg"] = f"{index:<3500}".encode()
        files[f"{index:02}.txt"] = f"Image {index}".ljust(3500).encode()
    return create_tar(files, mode)


def fill_with_zeros(content, start, end=None):
    return content[:start] + bytes(len(content[start:end])) + (content[end:] if end else b"")


def read_pairs(content):
    Path("pairs.tar").write_bytes(content)
    return [(example.image.read_bytes(), example.captions) for example in read_dataset("pairs.tar").examples]


SHARD = create_shard(range(10))
COMPRESSED_SHARD = gzip.compress(SHARD, compresslevel=0)
DAMAGED_SHARDS = {
    "zero tail": (fill_with_zeros(SHARD, 10 * MEMBER_SIZE), 5),
    "zero tail from within an image": (fill_with_zeros(SHARD, 10 * MEMBER_SIZE + 2000), 6),
    "zero tail, then compressed": (gzip.compress(fill_with_zeros(SHARD, 10 * MEMBER_SIZE)), 5),
    "zero range": (fill_with_zeros(SHARD, 4 * MEMBER_SIZE, 12 * MEMBER_SIZE), 2),
    "zero header": (fill_with_zeros(SHARD, 4 * MEMBER_SIZE, 4 * MEMBER_SIZE + 512), 2),
    "only zeros": (bytes(1 << 16), 0),
    "truncated second archive": (SHARD + create_shard(range(10, 20))[: 2 * MEMBER_SIZE], 11),
    "truncated gzip": (COMPRESSED_SHARD[: 10 * MEMBER_SIZE], 5),
    "gzip checksum": (COMPRESSED_SHARD[:-8] + bytes(4) + COMPRESSED_SHARD[-4:], 10),
}


@pytest.mark.parametrize("damage", DAMAGED_SHARDS)
def test_damaged_shard_error_names_shard(run_bulk, damage):
    content, image_count = DAMAGED_SHARDS[damage]
    Path("0.tar").write_bytes(content)
    job = run_bulk("0.tar")
    assert (job.counts["captioned"], job.counts["failed"]) == (image_count, 1)
    assert job.error_messages[0].startswith(f"{Path.cwd()}/0.tar: incomplete tar archive")
    with pytest.raises(CutlineError, match=r"0\.tar: incomplete tar archive"):
        read_dataset("0.tar")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_concatenated_shards_are_read_completely(run_bulk, mode):
    Path("0.tar").write_bytes(create_shard(range(10), mode) + create_shard(range(10, 20), mode))
    assert run_bulk("0.tar").format_summary() == "20 captioned."
    assert list(map(int, read_output_captions())) == list(range(20))
    pairs = [
        (int(example.image.read_bytes()), example.captions) for example in read_dataset("0.tar").examples
    ]
    assert pairs == [(index, [f"Image {index}"]) for index in range(20)]


@pytest.mark.parametrize("record_size", [512, 10240, 1 << 16, 1 << 20])
def test_padding_of_any_common_record_size_is_accepted(run_bulk, record_size):
    content = SHARD[: 20 * MEMBER_SIZE + 1024]
    Path("0.tar").write_bytes(content + bytes(-len(content) % record_size))
    assert run_bulk("0.tar").format_summary() == "10 captioned."


def test_pax_headers_are_read_and_links_are_reported(run_bulk):
    long_name = "a" * 200
    with tarfile.open("0.tar", "w", pax_headers={"comment": "x" * 20000}) as archive:
        for name in (f"{long_name}.jpg", f"{long_name}.txt"):
            member = tarfile.TarInfo(name)
            member.size = 4
            archive.addfile(member, io.BytesIO(b"A ok"))
        link = tarfile.TarInfo("b.jpg")
        link.type = tarfile.LNKTYPE
        link.linkname = f"{long_name}.jpg"
        archive.addfile(link)
    assert run_bulk("0.tar").format_summary() == "1 captioned, 1 failed."
    assert "a link" in read_rows(Path("out"))[1]["error"]
    dataset = read_dataset("0.tar")
    assert [example.captions for example in dataset.examples] == [["A ok"]]
    assert ["b.jpg: a link" in str(error) for error in dataset.image_errors] == [True]


@pytest.mark.parametrize("is_one_archive", [False, True])
def test_repeated_name_keeps_each_caption(fake_spec, is_one_archive):
    first = create_tar({"0.jpg": b"a", "0.txt": b"One", "1.jpg": b"b", "1.txt": b"Two"})
    second = create_tar({"0.jpg": b"c", "0.txt": b"Three"})
    content = (first[:4096] if is_one_archive else first) + second
    assert read_pairs(content) == [(b"a", ["One"]), (b"b", ["Two"]), (b"c", ["Three"])]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"1.caption.txt": b"One"}, ["One"]),
        ({"1.jpg.txt": b"One"}, ["One"]),
        ({"1.en.txt": b"One"}, ["One"]),
        ({"1.txt": b"One", "1.jpg.txt": b"Other"}, ["One"]),
        ({"1.url.txt": b"Other", "1.Caption.TXT": b"One"}, ["One"]),
        ({"1.caption_0.txt": b"One", "1.caption_1.txt": b"Two"}, ["One", "Two"]),
        ({"1.url.txt": b"Other", "1.meta.json": b'{"caption": "One"}'}, ["One"]),
    ],
)
def test_text_belongs_to_the_image_with_its_key(fake_spec, texts, expected):
    files = {"1.jpg": b"a", "1.mask.png": b"b", **texts, "10.jpg": b"c"}
    assert read_pairs(create_tar({f"v1.0/{name}": content for name, content in files.items()})) == [
        (b"a", expected)
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("s-{008..010}.tar", [8, 9, 10]),
        ("s-{007,011}.tar", [7, 11]),
        ("s-{00{7..8},01*}.tar", [7, 8, 10, 11]),
        ("literal-{a,b}.tar", [0]),
    ],
)
def test_brace_pattern_expands(run_bulk, pattern, expected):
    for index in range(7, 12):
        Path(f"s-{index:03}.tar").write_bytes(create_shard([index]))
    Path("literal-{a,b}.tar").write_bytes(create_shard([0]))
    run_bulk(pattern)
    assert list(map(int, read_output_captions())) == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("s-{0..1}.tar", r"s-1\.tar: no such file"),
        ("s-{0.tar", r"s-\{0\.tar: no such file"),
        ("s-{0..999999999999}.tar", "more than 1,000,000 names"),
    ],
)
def test_brace_pattern_is_refused(run_bulk, pattern, message):
    Path("s-0.tar").write_bytes(SHARD)
    with pytest.raises(CutlineError, match=message):
        run_bulk(pattern)


@pytest.mark.parametrize("mode", ["w", "w:bz2"])
def test_member_name_is_not_read_as_bzip2_signature(run_bulk, mode):
    Path("a.tar").write_bytes(create_tar({"BZh9kQx.jpg": b"first"}, mode))
    assert run_bulk("a.tar").format_summary() == "1 captioned."
    assert read_output_captions() == ["first"]
