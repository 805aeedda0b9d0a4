"""The files that the manual's examples name. An example that names a new one needs it added here."""

import json
import shutil
import tarfile
from pathlib import Path

from docs.doc_parser import ROOT
from synthetic_data import create_scene, save_regions, save_scenes, save_unpaired_text

import cutline

SEEDS = range(10)
PHOTOS = "cat.jpg coffee.jpg cover.png dog.jpg new.jpg street.jpg new-photos/leaf.jpg site/cat.jpg"
TEXTS = "jokes.txt love.txt pirate.txt poems.txt queries.txt sentences.txt"
RESULTS = "baseline.json captions.json new.json old.json other.json results.json"
MODELS = "first second my-german-model"


def create_example_files():
    """Fills the working directory."""
    shutil.copytree(ROOT / "samples", "samples")
    for directory in ("aerial", "DATA", "dataset", "flickr8k/images", "my-data", "VG_100K"):
        save_scenes(Path(directory), SEEDS)
    save_scenes(Path("plants"), range(20))  # The tutorial says that twenty are enough.
    save_scenes(Path("photos"), SEEDS[:4])
    for photo in map(Path, PHOTOS.split()):
        photo.parent.mkdir(exist_ok=True)
        create_scene(0).image.resize((400, 300)).save(photo)
    write("site/index.html", '<html lang="en"><img src="cat.jpg">')
    write(TEXTS, save_unpaired_text(Path("my-data")).read_text())
    add_caption_files()
    add_data_sets()

    cutline.train("my-data", "my-model")
    cutline.train("my-data", "my-retrieval-model", method="retrieval")
    for name in MODELS.split():
        shutil.copytree("my-model", name)


def add_caption_files():
    captions = {f"{seed:04}.png": create_scene(seed).caption for seed in SEEDS[:4]}
    references = {file: [caption, "Two squares on grey."] for file, caption in captions.items()}
    rows = [{"file": file, "caption": caption.replace("and", "with")} for file, caption in captions.items()]
    write("references.json captions_val2017.json", json.dumps(references))
    write(RESULTS, json.dumps(rows))
    write("old.jsonl new.jsonl", "\n".join(map(json.dumps, rows)))


def add_data_sets():
    write("flickr8k/Flickr_8k.trainImages.txt", "\n".join(f"{seed:04}.png" for seed in SEEDS))
    write("flickr8k/ExpertAnnotations.txt", "a.jpg\ta.jpg#0\t3\t4\t4\na.jpg\tb.jpg#0\t1\t1\t2")
    write("flickr8k-zh/captions.txt", "\n".join(f"{seed:04}.png#zhc#0 一只狗。" for seed in SEEDS))

    save_regions(Path("VG_100K")).rename("region_descriptions.json")
    paragraphs = [
        {"image_id": f"{seed:04}", "paragraph": f"{create_scene(seed).caption} It sits."} for seed in SEEDS
    ]
    write("paragraphs_v1.json", json.dumps(paragraphs))
    write("train_split.json", json.dumps([row["image_id"] for row in paragraphs]))

    with tarfile.open("captions.tar", "w") as archive:
        archive.add("my-data")


def write(names, text):
    for file in map(Path, names.split()):
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")
