"""Region captions and paragraphs."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic_data import create_scene, get_scene_regions, save_scenes

import cutline
from cutline import CutlineError
from cutline.data.dataset import read_dataset
from cutline.encoders import object_detector
from cutline.encoders.boxes import apply_box_deltas, apply_nms, compute_iou, encode_box_deltas
from cutline.encoders.features import Detection
from cutline.text.vocabulary import EOS_TOKEN_ID


def compute_xywh_iou(first_box, second_box):
    def to_corners(x, y, width, height):
        return torch.tensor([[x, y, x + width, y + height]]).float()

    return compute_iou(to_corners(*first_box), to_corners(*second_box)).item()


def test_box_deltas_iou_and_nms_give_expected_values():
    boxes = torch.tensor([[0, 0, 0.4, 0.4], [0, 0, 0.4, 0.2], [0.5, 0.5, 1, 1]])
    deltas = encode_box_deltas(boxes, boxes.flip(0))
    torch.testing.assert_close(apply_box_deltas(boxes, deltas), boxes.flip(0))
    assert compute_iou(boxes, boxes)[0].tolist() == pytest.approx([1, 0.5, 0])
    assert apply_nms(boxes, torch.tensor([2, 3, 1]), 0.3, 9) == [1, 2]
    assert apply_nms(boxes, torch.tensor([2, 3, 1]), 0.6, 2) == [1, 0]


def test_dense_gives_each_object_a_box_and_a_phrase(train, load, held_out_examples):
    captions = load(train.once("dense")).caption_many([scene.image for scene in held_out_examples])
    correct_count = 0
    for caption, scene in zip(captions, held_out_examples, strict=True):
        actual = {region.text: region.box for region in caption.regions[:2]}
        expected = get_scene_regions(scene)
        if actual.keys() == expected.keys():
            correct_count += all(compute_xywh_iou(actual[text], expected[text]) > 0.5 for text in expected)
    assert correct_count > 0.8 * len(held_out_examples)


def test_dense_connects_phrase_to_box_and_context(train, load, extract_features, held_out_examples):
    model = load(train.once("dense")).model
    [feature_map], [global_embedding] = model.compute_feature_maps(
        extract_features(model, held_out_examples[:1])
    )
    box = torch.tensor([[0.1, 0.1, 0.5, 0.5]], requires_grad=True)
    phrases = [[*model.encode_caption("A dog"), EOS_TOKEN_ID]]
    embeddings = model.pool_regions(feature_map, global_embedding, box).embeddings
    outputs, final_box = model.run_joint_inference(embeddings, phrases, box)
    # The phrase loss has a gradient in all four box coordinates.
    assert torch.autograd.grad(outputs.compute_logprobs().sum(), box)[0].all()

    other_phrases = [[*model.encode_caption("A red mat"), EOS_TOKEN_ID]]
    _, other_box = model.run_joint_inference(embeddings, other_phrases, box)
    assert not torch.equal(final_box, other_box)

    other_context_embeddings = model.pool_regions(feature_map, -global_embedding, box).embeddings
    other_outputs, _ = model.run_joint_inference(other_context_embeddings, phrases, box)
    assert not torch.allclose(outputs.logits, other_outputs.logits)


def test_dense_trains_without_context_and_joint_inference(
    train, load, few_scenes, held_out_examples, tmp_path
):
    captioner = load(train(tmp_path, "dense", few_scenes, steps=2, context=False, joint=False))
    assert len(captioner.model.region_decoder.lstms) == 1
    assert captioner.caption(held_out_examples[0].image).regions


def test_box_option_captions_specified_region(train, load, held_out_examples):
    left_scene, right_scene = held_out_examples[:2]
    dense_captioner = load(train.once("dense"))
    for phrase, box in get_scene_regions(left_scene).items():
        assert dense_captioner.caption(left_scene.image, box=box).text == phrase

    captioner = load(train.once("show-tell"))
    image = Image.new("RGB", (112, 56))
    image.paste(left_scene.image, (0, 0))
    image.paste(right_scene.image, (56, 0))
    caption = captioner.caption(image, box="56, 0, 500, 56")
    assert caption.text == captioner.caption(right_scene.image).text
    assert caption.box == (56, 0, 56, 56)
    assert caption.size == (112, 56)
    with pytest.raises(cutline.ImageError, match="outside its 112x56"):
        captioner.caption(image, box=(200, 0, 5, 5))
    for invalid_box in ("1,2,3", "0,0,-5,5", "a,b,c,d", "0,0,nan,1"):
        with pytest.raises(CutlineError, match="`box` must be"):
            captioner.resolve_options(box=invalid_box)


def test_regions_appear_in_reports_and_explanations(train, command, held_out_examples, tmp_path):
    image_path = tmp_path / "photo.png"
    held_out_examples[0].image.resize((224, 112)).save(image_path)
    arguments = ["caption", image_path, "--model", train.once("dense"), "--precision", "fp32"]

    row = json.loads(command(*arguments, "--format", "jsonl", "--regions", "2").stdout)
    assert row["size"] == [224, 112]
    assert len(row["regions"]) == 2
    assert row["regions"][0]["box"][2] > 40
    assert len(command(*arguments, "--regions", "2").stdout.splitlines()) == 2
    coco_rows = json.loads(command(*arguments, "--format", "coco").stdout)
    assert coco_rows[0]["regions"][0] == row["regions"][0]

    html = command(*arguments, "--format", "html").stdout
    thumbnail = Image.open(io.BytesIO(base64.b64decode(html.partition("base64,")[2].partition('"')[0])))
    assert "<ol><li>A " in html
    assert np.abs(np.int16(thumbnail) - np.array(Image.open(image_path))).max() > 100

    explanation = cutline.explain(image_path, train.once("dense"), precision="fp32")
    assert (255, 255, 0) in {color for _, color in explanation.render_boxes().getcolors(1 << 16)}
    assert explanation.region_captions[0] == row["regions"][0]["caption"]


def test_object_detector_gives_any_model_regions_and_paragraphs(train, load, held_out_examples, monkeypatch):
    detections = [
        Detection("cat", 0.9, (0.5, 0, 1, 1)),
        Detection("person", 0.8, (0, 0, 0.4, 1)),
        Detection("bus", 0.7, (0, 0, 0.01, 0.01)),
    ]

    def detect_objects(self, images, score_threshold):
        return [detections] * len(images)

    monkeypatch.setattr(object_detector.ObjectDetector, "__init__", lambda *_: None)
    monkeypatch.setattr(object_detector.ObjectDetector, "detect_objects", detect_objects)
    monkeypatch.setattr("cutline.pipelines.paragraphs._MIN_NEW_WORD_FRACTION", 0.3)
    captioner = load(train.once("transformer"))
    scene = next(scene for scene in held_out_examples if "dog" in scene.caption)

    caption = captioner.caption(scene.image, regions=5)
    assert caption.text == scene.caption
    assert [(region.box, region.text[-4:]) for region in caption.regions] == [
        ((28, 0, 28, 56), "cat."),
        ((0, 0, 22, 56), "man."),
    ]

    first, second, third = captioner.caption(scene.image, paragraph=True).text.split(". ")
    assert first + "." == scene.caption
    assert second.startswith("On the right, a ")
    assert third.startswith("On the left")


def test_read_dataset_supports_visual_genome_formats(tmp_path):
    image_ids = (1, 2, 3)
    (tmp_path / "VG_100K").mkdir()
    for image_id in image_ids:
        create_scene(image_id).image.resize((200, 100)).save(tmp_path / f"VG_100K/{image_id}.jpg")

    def create_region(phrase, x):
        return {"region_id": 9, "phrase": phrase, "x": x, "y": -5, "width": 100, "height": 55}

    def create_entry(image_id):
        regions = [create_region("a mat", 150), create_region(" ", 0), create_region("outside", 900)]
        return {"id": image_id, "regions": regions}

    entries = [create_entry(image_id) for image_id in image_ids]
    regions_path = tmp_path / "region_descriptions.json"
    regions_path.write_text(json.dumps(entries))
    (tmp_path / "splits.json").write_text('{"train": [1, 3], "val": [2]}')
    first, second, _ = read_dataset(regions_path, splits_path=tmp_path / "splits.json").examples
    assert first.captions == ["a mat"]
    assert first.boxes == [(0.75, 0, 1, 0.5)]
    assert (first.split, second.split) == ("train", "val")

    rows = [
        {"url": f"https://example.org/VG_100K/{image_id}.jpg", "image_id": image_id, "paragraph": "One. Two."}
        for image_id in (1, 2)
    ]
    (tmp_path / "paragraphs_v1.json").write_text(json.dumps(rows))
    (tmp_path / "train_split.json").write_text("[2]")
    (tmp_path / "test_split.json").write_text("[1]")
    examples = read_dataset(tmp_path / "paragraphs_v1.json", splits_path=tmp_path).examples
    assert [(example.captions, example.split) for example in examples] == [
        (["One. Two."], "test"),
        (["One. Two."], "train"),
    ]

    del entries[1]["regions"][0]["x"]
    regions_path.write_text(json.dumps(entries))
    with pytest.raises(CutlineError, match=r"region_descriptions\.json: in entry 2, each region needs"):
        read_dataset(regions_path)


def test_dense_rejects_data_without_boxes(few_scenes, encoder, tmp_path):
    with pytest.raises(CutlineError, match="needs phrases with boxes"):
        cutline.train(few_scenes, tmp_path, method="dense", encoder=encoder, precision="fp32")


def to_paragraph(caption):
    """Return a scene's caption as two sentences, or three if it has a dog."""
    mat, animal = caption.split(" and ")
    paragraph = f"{mat}. There is {animal}"
    return f"{paragraph} It barks." if "dog" in animal else paragraph


def test_paragraph_sentences_follow_image_and_topics(
    train, load, extract_features, held_out_examples, tmp_path
):
    data = save_scenes(tmp_path / "data", range(150), to_paragraph)
    captioner = load(train(tmp_path / "model", "paragraph", data))
    captions = captioner.caption_many([scene.image for scene in held_out_examples])
    pairs = zip(captions, held_out_examples, strict=True)
    correct_count = sum(caption.text == to_paragraph(scene.caption) for caption, scene in pairs)
    assert correct_count > 0.8 * len(held_out_examples)

    # Replacing one topic changes only its sentence.
    model = captioner.model
    dog_scene = next(scene for scene in held_out_examples if scene.caption == "A red mat and a dog.")
    cat_scene = next(scene for scene in held_out_examples if scene.caption == "A blue mat and a cat.")
    features = extract_features(model, [dog_scene, cat_scene])
    topics, _ = model.predict_topics(features)
    mixed_topics = torch.stack([topics[0, 0], topics[1, 1], topics[0, 2]])
    [paragraph] = model.generate_paragraph(mixed_topics, model.get_default_options())
    assert paragraph.text == "A red mat. There is a cat. It barks"

    # Topics depend on the regions, but not on their order.
    reordered_features = torch.cat([features[:, :1], features[:, 1:].flip(1)], dim=1)
    torch.testing.assert_close(model.predict_topics(reordered_features)[0], topics)
    swapped_features = torch.cat([features[:, :1], features[:, 1:].flip(0)], dim=1)
    assert not torch.allclose(model.predict_topics(swapped_features)[0], topics)
