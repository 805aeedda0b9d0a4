"""Derive training data for `dense` and `paragraph` from captioned images, and measure box recall.

    python benchmarks/regions.py boxes OUT.json IMAGES_PER_DATASET DATA...
    python benchmarks/regions.py paragraphs OUT.json DATA
    python benchmarks/regions.py recall MODEL instances_val.json IMAGES

boxes: DETR's detections in training images. A box's phrase is a noun phrase from the image's captions that
names its class, if it is the only box of that class, and otherwise the class name. They are model-labelled.
paragraphs: each image's longest caption, followed by up to two that each add three new content words.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch

import cutline
from cutline.data.dataset import Example, read_dataset
from cutline.data.images import normalize_box
from cutline.encoders.boxes import compute_iou
from cutline.encoders.object_detector import ObjectDetector
from cutline.metrics.coco_categories import get_category
from cutline.pipelines.croppable_image import CroppableImage
from cutline.runtime.device import select_device_config
from cutline.text.chunks import split_into_chunks
from cutline.text.vocabulary import normalize_caption

MAX_BOXES = 10
MAX_PRINTED_BOXES = 25
LARGE_OBJECT_AREA = 96**2


def extract_noun_phrases(captions):
    """Return the noun phrases of `captions` that end in a singular noun, by that noun's COCO category."""
    phrases = defaultdict(list)
    for caption in captions:
        for chunk in split_into_chunks(caption):
            if chunk.chunk_type == "NP" and chunk.tags[-1] == "NN":
                phrases[get_category(chunk.tokens[-1].strip())].append("".join(chunk.tokens).strip())
    return phrases


def detect_regions(detector: ObjectDetector, example: Example):
    """Return the example's regions in Visual Genome's format: a phrase and a box in pixels."""
    image = CroppableImage.from_source(example.name)
    phrases_by_label = extract_noun_phrases(example.captions)
    [detections] = detector.detect_objects(
        [image.pil_image], confidence_threshold=0.8, max_detections=MAX_BOXES
    )
    label_counts = Counter(detection.label for detection in detections)
    regions = []
    for detection in detections:
        label = detection.label
        if label_counts[label] == 1 and phrases_by_label[label]:
            phrases = phrases_by_label[label][:3]
        else:
            article = "an" if label[0] in "aeiou" else "a"
            phrases = [f"{article} {label}"]
        box = dict(zip(("x", "y", "width", "height"), image.to_pixel_box(detection.box), strict=True))
        regions += [{"phrase": phrase, **box} for phrase in phrases]
    return regions


def write_boxes(output_file, images_per_dataset, *datasets):
    detector = ObjectDetector(select_device_config())
    entries = []
    for dataset in map(read_dataset, datasets):
        examples = dataset.get_split("train") or dataset.examples
        for example in examples[: int(images_per_dataset)]:
            regions = detect_regions(detector, example)
            if regions:
                entries.append({"file_name": str(Path(example.name).resolve()), "regions": regions})
    Path(output_file).write_text(json.dumps(entries))
    print(f"{len(entries)} images, {sum(len(entry['regions']) for entry in entries)} phrases")


def build_paragraph(captions):
    used_words = set()
    sentences = []
    for caption in sorted(captions, key=len, reverse=True):
        words = {word for word in caption.lower().split() if len(word) > 3}
        if len(sentences) < 3 and (not sentences or len(words - used_words) >= 3):
            sentences.append(normalize_caption(caption).rstrip(". ") + ".")
            used_words |= words
    return " ".join(sentences)


def write_paragraphs(output_file, data):
    rows = []
    for example in read_dataset(data).examples:
        file = str(Path(example.name).resolve())
        rows.append({"file": file, "paragraph": build_paragraph(example.captions), "split": example.split})
    Path(output_file).write_text(json.dumps(rows))


def measure_recall(model, instances_file, image_directory):
    instances = json.loads(Path(instances_file).read_text())
    boxes_by_image = defaultdict(list)
    for annotation in instances["annotations"]:
        if not annotation.get("iscrowd"):
            boxes_by_image[annotation["image_id"]].append(annotation["bbox"])
    captioner = cutline.load(model)
    best_ious = []
    is_large = []
    predicted_count = 0
    for image in instances["images"]:
        target_boxes = boxes_by_image[image["id"]]
        if not target_boxes:
            continue
        caption = captioner.caption(Path(image_directory, image["file_name"]), regions=MAX_BOXES)
        # The empty box keeps the maximum defined when there is no prediction.
        predictions = torch.tensor([[0.0] * 4, *(box for _, box in caption.get_numbered_boxes())])
        targets = torch.tensor([normalize_box(box, caption.size) for box in target_boxes])
        best_ious += compute_iou(targets, predictions).amax(1).tolist()
        is_large += [width * height >= LARGE_OBJECT_AREA for _, _, width, height in target_boxes]
        predicted_count += len(caption.regions)
        if predicted_count < MAX_PRINTED_BOXES:
            print(
                image["file_name"], *(f"  {region.box} {region.text}" for region in caption.regions), sep="\n"
            )
    hits = (torch.tensor(best_ious) >= 0.5).float()
    print(f"{predicted_count} boxes. At an IoU of 0.5, recall is {hits.mean():.1%} of {len(hits)} objects,")
    print(f"and {hits[is_large].mean():.1%} of the {sum(is_large)} that are 96x96 pixels or larger.")


COMMANDS = {"boxes": write_boxes, "paragraphs": write_paragraphs, "recall": measure_recall}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
