import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_data import create_scene, save_scenes

from cutline import CutlineError
from cutline.data.dataset import read_dataset
from cutline.data.readers import read_captions
from cutline.data.splits import create_missing_splits

SPLITS = ["train", "train", "train", "val", "test"]


def encode_scene(seed):
    buffer = io.BytesIO()
    create_scene(seed).image.save(buffer, "png")
    return buffer.getvalue()


IMAGES = [encode_scene(seed) for seed in range(5)]
CAPTIONS = [[f"Picture {index}, once.", f"Picture {index} again."] for index in range(5)]
ROWS = [(index, f"{index}.png", SPLITS[index], CAPTIONS[index]) for index in range(5)]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_images(directory):
    for index, image in enumerate(IMAGES):
        write_file(directory / f"{index}.png", image)


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            data = content.encode() if isinstance(content, str) else content
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_sidecar_layout(root):
    for index, name, split, captions in ROWS:
        write_file(root / split / name, IMAGES[index])
        write_file(root / split / f"{index}.txt", "\ufeff" + "\r\n".join(captions))


def write_metadata_layout(root):
    write_images(root)
    rows = ({"file_name": name, "text": captions, "split": split} for _, name, split, captions in ROWS)
    write_file(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)))


def write_csv_layout(root):
    write_images(root / "Images")
    rows = (f"{name};{caption};{split.upper()}" for _, name, split, captions in ROWS for caption in captions)
    write_file(root / "Labels.CSV", "\n".join(["My photos", "", "File;Caption;Split", *rows]))
    write_file(root / "notes.txt", "These were taken in May.")


def write_coco_layout(root):
    write_images(root / "photos")
    for split in set(SPLITS):
        split_rows = [row for row in ROWS if row[2] == split]
        image_entries = [{"id": index, "file_name": name} for index, name, *_ in split_rows]
        annotations = [
            {"image_id": index, "caption": caption}
            for index, *_, captions in split_rows
            for caption in captions
        ]
        write_file(
            root / f"annotations/captions_{split}2017.json",
            json.dumps({"images": image_entries, "annotations": annotations}),
        )
    write_file(root / "annotations/instances_val2017.json", "{}")


def write_karpathy_layout(root):
    write_images(root / "images")
    rows = [
        {
            "filename": f"{index}.tif",
            "split": split if index else "restval",
            "sentences": [{"raw": caption} for caption in captions],
        }
        for index, _, split, captions in ROWS
    ]
    write_file(root / "dataset.json", json.dumps({"images": rows}))


def write_flickr_layout(root):
    write_images(root / "images")
    lines = (
        f"{name}#{caption_index}\t{caption}"
        for _, name, _, captions in ROWS
        for caption_index, caption in enumerate(captions)
    )
    write_file(root / "Flickr8k.token.txt", "\n".join(lines))
    for split, split_alias in [("train", "train"), ("val", "dev"), ("test", "test")]:
        write_file(
            root / f"Flickr_8k.{split_alias}Images.txt", "\n".join(row[1] for row in ROWS if row[2] == split)
        )


def write_hub_parquet_layout(root):
    """Write one row per caption, with the same placeholder file name for every image."""
    (root / "data").mkdir()
    for split, split_alias in [("train", "train"), ("val", "validation"), ("test", "test")]:
        rows = [
            {"image": {"bytes": IMAGES[index], "path": "image.png"}, "text": caption}
            for index, _, row_split, captions in ROWS
            for caption in captions
            if row_split == split
        ]
        pq.write_table(
            pa.Table.from_pylist(rows), root / f"data/{split_alias}-00000-of-00001.parquet", row_group_size=3
        )


def write_binary_parquet_layout(root):
    rows = [
        {"jpg": IMAGES[index], "captions": captions, "split": split} for index, _, split, captions in ROWS
    ]
    pq.write_table(pa.Table.from_pylist(rows), root / "all.parquet")


def write_path_parquet_layout(root):
    write_images(root / "images")
    rows = [
        {"image": {"bytes": None, "path": name}, "caption": texts, "split": split}
        for _, name, split, texts in ROWS
    ]
    schema = pa.schema(
        {
            "image": pa.struct({"bytes": pa.binary(), "path": pa.string()}),
            "caption": pa.list_(pa.string()),
            "split": pa.string(),
        }
    )
    pq.write_table(pa.Table.from_pylist(rows, schema), root / "all.parquet")


def write_webdataset_layout(root):
    for index, _, split, captions in ROWS:
        text = (
            ("./x/0.txt", "\n".join(captions))
            if index % 2
            else ("./x/0.json", json.dumps({"caption": captions}))
        )
        files = [text, ("./x/._0.png", "junk"), ("./x/0.rgb.PNG", IMAGES[index])]
        write_tar(root / f"{split}-{index:06}.tar{'.gz' * (index == 2)}", files)


def write_img2dataset_layout(root):
    for index, name, split, captions in ROWS:
        row = json.dumps({"url": "https://example.org/a.png", "caption": captions, "split": split})
        write_tar(root / f"{index}.tar", [(name, IMAGES[index]), (f"{index}.json", row)])
        pq.write_table(
            pa.table({"url": ["https://example.org/a.png"], "caption": ["A"]}), root / f"{index}.parquet"
        )
        write_file(root / f"{index}_stats.json", '{"count": 1}')


def write_unzipped_flickr_layout(root):
    write_flickr_layout(root / "text")
    (root / "text/images").rename(root / "Flicker8k_Dataset")


def write_split_list_layout(root):
    write_images(root / "all")
    for _, name, _, captions in ROWS:
        write_file(root / f"all/{name}.txt", "\n".join(captions))
    for split in set(SPLITS):  # The training list has every image.
        write_file(root / f"{split}.txt", "\n".join(row[1] for row in ROWS if split in (row[2], "train")))


def write_repeated_name_layout(root, table_path_template="{}.csv"):
    for split in set(SPLITS):
        indices = list(enumerate(index for index in range(5) if SPLITS[index] == split))
        for position, index in indices:
            write_file(root / split / f"{position}.png", IMAGES[index])
        rows = (f"{position}.png|{caption}" for position, index in indices for caption in CAPTIONS[index])
        write_file(root / table_path_template.format(split), "\n".join(["image|caption", *rows]))


def write_csv_per_split_layout(root):
    write_repeated_name_layout(root, "{}/captions.csv")


def write_cross_platform_name_layout(root):
    rows = ["file_name\ttext\tsplit"]
    for index, _, split, captions in ROWS:
        write_file(root / f"images/{index}e\u0301.png", IMAGES[index])
        name = [f"images/{index}e\u0301.png", f"images\\{index}\u00e9.png"][index % 2]
        rows += [f"{name}\t{caption}\t{split}" for caption in captions]
    write_file(root / "metadata.csv", "\n".join(rows))


LAYOUTS = [
    write_img2dataset_layout,
    write_unzipped_flickr_layout,
    write_split_list_layout,
    write_repeated_name_layout,
    write_csv_per_split_layout,
    write_cross_platform_name_layout,
    write_sidecar_layout,
    write_metadata_layout,
    write_csv_layout,
    write_coco_layout,
    write_karpathy_layout,
    write_flickr_layout,
    write_hub_parquet_layout,
    write_binary_parquet_layout,
    write_path_parquet_layout,
    write_webdataset_layout,
]


def list_examples(dataset):
    return sorted(
        (IMAGES.index(example.image.read_bytes()), example.split, example.captions)
        for example in dataset.examples
    )


@pytest.mark.parametrize("write_layout", LAYOUTS)
def test_read_dataset_gives_same_examples_for_every_layout(write_layout, tmp_path):
    write_layout(tmp_path)
    dataset = read_dataset(tmp_path)
    assert list_examples(dataset) == [(index, split, captions) for index, _, split, captions in ROWS]
    assert (dataset.image_errors, dataset.uncaptioned_names) == ([], [])
    assert [example.image.read_bytes() for example in dataset.examples[::-1]][::-1] == [
        example.image.read_bytes() for example in dataset.examples
    ]


@pytest.mark.parametrize("write_layout", [write_flickr_layout, write_karpathy_layout, write_sidecar_layout])
def test_read_dataset_uses_images_and_splits_of_other_directory(write_layout, tmp_path):
    write_layout(tmp_path / "english")
    write_file(
        tmp_path / "zh/captions.txt", "\n".join(f"{index}.png#zhc#0 第{index}张。" for index in range(5))
    )
    expected = [(index, SPLITS[index], [f"第{index}张。"]) for index in range(5)]
    assert (
        list_examples(read_dataset(tmp_path / "zh", tmp_path / "english", tmp_path / "english")) == expected
    )
    if write_layout is write_flickr_layout:  # Its split lists are in the image directory's parent.
        assert list_examples(read_dataset(tmp_path / "zh", tmp_path / "english/images")) == expected


def test_read_dataset_does_not_treat_class_directory_train_as_split(tmp_path):
    save_scenes(tmp_path / "train", range(2))
    save_scenes(tmp_path / "bus", range(2, 4))
    assert [example.split for example in read_dataset(tmp_path).examples] == [None] * 4


def test_read_dataset_prefers_caption_file_to_few_sidecars(tmp_path):
    write_karpathy_layout(tmp_path)
    write_file(tmp_path / "images/0.txt", "A draft.")
    assert list_examples(read_dataset(tmp_path))[0] == (0, "train", CAPTIONS[0])


def test_read_dataset_reports_missing_image(tmp_path):
    write_metadata_layout(tmp_path)
    (tmp_path / "1.png").unlink()
    assert list(map(str, read_dataset(tmp_path).image_errors)) == [
        f"{tmp_path}/1.png: no such file or directory"
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no captions here"),
        ({"a.csv": "file,text\n0.png,One", "b.csv": "file,text\n0.png,Two"}, "could hold the captions"),
        ({"captions.json": '{"0.png": '}, "captions.json: line 1"),
        (
            {"captions.txt": "0.png\t猫がソファに座っている".encode("cp932")},
            "captions.txt: this is not UTF-8",
        ),
        ({"a.csv": "file,text\nnone.png,One"}, "none of its images"),
        ({"a.parquet": "PAR1"}, "a.parquet: not a valid Parquet file"),
        ({"a.tar": "no"}, "a.tar: incomplete tar archive"),
    ],
)
def test_read_dataset_reports_why_directory_is_unusable(tmp_path, files, message):
    write_images(tmp_path)
    for name, content in files.items():
        write_file(tmp_path / name, content)
    with pytest.raises(CutlineError, match=message):
        read_dataset(tmp_path)


def test_read_dataset_rejects_truncated_shard(tmp_path):
    file = tmp_path / "a.tar"
    write_tar(file, [("0.txt", "One"), ("0.png", IMAGES[0])])
    write_file(file, file.read_bytes()[:3000])
    with pytest.raises(CutlineError, match=r"a\.tar: incomplete tar archive"):
        read_dataset(file)


def read_and_split_dataset(directory, seed=0):
    dataset = read_dataset(directory)
    create_missing_splits(dataset, holdout_fraction=0.2, seed=seed, previous_assignments={})
    return {example.digest: example.split for example in dataset.examples}, dataset


def test_create_missing_splits_depends_on_image_content_and_seed(tmp_path):
    splits, _ = read_and_split_dataset(save_scenes(tmp_path / "a", range(30)))
    assert sorted(splits.values()) == ["test"] * 6 + ["train"] * 18 + ["val"] * 6
    assert read_and_split_dataset(tmp_path / "a", seed=1)[0] != splits
    save_scenes(tmp_path / "a/copies", range(30), str.upper)
    assert all(
        example.split == splits[example.digest]
        for example in read_and_split_dataset(tmp_path / "a")[1].examples
    )


def test_create_missing_splits_keeps_test_and_takes_validation_from_train(tmp_path):
    save_scenes(tmp_path / "test", range(3))
    save_scenes(tmp_path / "train", range(2, 13))  # One of them is a test image too.
    dataset = read_and_split_dataset(tmp_path)[1]
    assert [len(dataset.get_split(split)) for split in ("train", "val", "test")] == [8, 2, 3]
    assert all("/test/" in example.name for example in dataset.get_split("test"))


def test_read_dataset_pairs_archive_texts_with_correct_images(tmp_path):
    names = ["cat.png", "cat.v2.png", "shot 10.01.png", "shot 10.02.png", "cat.mask.png"]
    texts = [("cat.txt", "A cat"), ("cat.v2.txt", "A dog"), ("shot 10.01.txt", "A shot")]
    write_tar(tmp_path / "a.tar", [*zip(names, IMAGES, strict=True), *texts])
    assert list_examples(read_dataset(tmp_path)) == [
        (index, None, [text]) for index, (_, text) in enumerate(texts)
    ]


def test_read_dataset_reads_split_only_table(tmp_path):
    data = save_scenes(tmp_path / "data", range(2))
    write_file(tmp_path / "splits.csv", "Image,Split\n0000.png,Train\n0001.png,Test")
    assert [
        example.split for example in read_dataset(data, splits_path=tmp_path / "splits.csv").examples
    ] == [
        "train",
        "test",
    ]


def test_read_dataset_skips_only_image_with_undecodable_sidecar(tmp_path):
    write_file(save_scenes(tmp_path, range(3)) / "0001.txt", "Кот спит на диване.".encode("cp1251"))
    dataset = read_dataset(tmp_path)
    [error] = dataset.image_errors
    assert str(error).startswith(f"{tmp_path}/0001.png: {tmp_path}/0001.txt: this is not UTF-8")
    assert (len(dataset.examples), dataset.uncaptioned_names) == (2, [])
    # Scoring must not silently drop a reference.
    with pytest.raises(CutlineError, match=r"0001\.txt: this is not UTF-8"):
        read_captions(tmp_path)


def test_read_dataset_warns_about_empty_split_list(tmp_path, caplog):
    write_split_list_layout(tmp_path)
    write_file(tmp_path / "test.txt", "\ufeff\r\n")
    assert not read_dataset(tmp_path).get_split("test")
    assert caplog.messages == [f"{tmp_path}/test.txt is empty, so it puts no image in the test split."]


@pytest.mark.parametrize("name", ["Test.txt", "Flickr_8k.testImages.txt"])
def test_create_missing_splits_trains_on_images_outside_test_list(tmp_path, name):
    write_file(tmp_path / name, "0001.png\r\n0002.png\r\n")
    dataset = read_dataset(save_scenes(tmp_path / "data", range(4)), splits_path=tmp_path / name)
    create_missing_splits(dataset, holdout_fraction=0, seed=0, previous_assignments={})
    assert [example.split for example in dataset.examples] == ["train", "test", "test", "train"]


def test_read_dataset_rejects_split_list_with_unknown_name(tmp_path):
    write_file(tmp_path / "mine.txt", "0001.png")
    with pytest.raises(
        CutlineError, match=r"mine\.txt: it gives no split\. Name a list of images train\.txt"
    ):
        read_dataset(save_scenes(tmp_path / "data", range(2)), splits_path=tmp_path / "mine.txt")
