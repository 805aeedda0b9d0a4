import csv
import json
import math
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
from synthetic_data import create_scene, save_scenes

import cutline
from cutline.data.image_storage import compute_digest
from cutline.methods import METHOD_CATALOG
from cutline.storage.model_directory import read_config, read_splits

SMALL_MODEL_FLAGS = ["--width", "32", "--layers", "1", "--learning-rate", "0.01"]


def test_train_accepts_a_20_row_csv(command, encoder, tmp_path):
    """One caption per image, quoted commas, no ids, no splits, and words that occur once."""
    expected_lines = set()
    with (tmp_path / "captions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Image", "Caption"])
        for seed in range(20):
            scene = create_scene(seed)
            scene.image.save(tmp_path / f"{seed}.png")
            description = f"{scene.caption[:-1].lower()} called Rex{seed}"
            writer.writerow([f"{seed}.png", f"look, {description}"])
            expected_lines.add(f"{tmp_path}/{seed}.png\tLook, {description}.")
    result = command(
        "train", tmp_path / "captions.csv", "--out", tmp_path / "m", "--encoder", encoder, *SMALL_MODEL_FLAGS
    )
    assert (result.exit_code, result.stdout) == (0, "")
    assert "16 train, 2 " in result.stderr and "0.0% of training tokens unknown" in result.stderr

    lines = command("caption", *tmp_path.glob("*.png"), "--model", tmp_path / "m").stdout.splitlines()
    assert len(expected_lines & set(lines)) == 16  # The names in the 4 held-out captions are unknown words.


def test_model_trained_on_chinese_generates_chinese(train, load, held_out_examples, tmp_path):
    translations = {
        "A ": "一块",
        "red ": "红",
        "blue ": "蓝",
        "mat and a ": "垫子和",
        "dog": "狗",
        "cat": "猫",
        "man": "人",
    }

    def translate_caption(caption):
        for english, chinese in translations.items():
            caption = caption.replace(english, chinese)
        return caption.replace(".", "。")

    data = save_scenes(tmp_path / "data", range(200), translate_caption)
    captioner = load(train(tmp_path / "m", "transformer", data))
    scene = next(scene for scene in held_out_examples if "dog" in scene.caption)
    expected = translate_caption(scene.caption)
    assert captioner.caption(scene.image).text == expected
    assert "狗" not in captioner.caption(scene.image, ban="狗").text
    assert captioner.caption(scene.image, max_length=3).text == expected[:3]


def test_trained_model_applies_generation_options(train, load, held_out_examples):
    captioner = load(train.once("transformer"))
    image = held_out_examples[0].image
    assert captioner.caption(image, opening="A BLUE cat").text.startswith("A blue cat")
    assert "mat" not in captioner.caption(image, ban="mat").text
    sampled = captioner.caption(image, n=50, temperature=50, seed=0)
    assert not any("\ufffd" in alternative.text for alternative in sampled.alternatives)
    assert captioner.caption(image, max_length=2).cut_off
    for options, message in [
        ({"opening": "A zebra"}, "'zebra' is not in this model's vocabulary"),
        ({"detail": True}, "for the pretrained model"),
        ({"prompt": "Who is it?"}, "for the pretrained model"),
    ]:
        with pytest.raises(cutline.CutlineError, match=message):
            captioner.caption(image, **options)


def test_train_reports_and_skips_invalid_images(command, encoder, tmp_path):
    data = save_scenes(tmp_path / "data", range(12))
    (data / "0001.png").write_bytes((data / "0001.png").read_bytes()[:300])
    (data / "0002.png").write_bytes(b"")
    (data / "0003.txt").unlink()
    (data / "0004.txt").write_text(" \n")
    result = command(
        "train", data, "--out", tmp_path / "m", "--encoder", encoder, "--steps", 1, "--max-tokens", 3
    )
    assert result.exit_code == 0
    for expected in ("0001.png: damaged", "0002.png: the file is empty", "0003.png", "0004.png", "8 train"):
        assert expected in result.stderr
    assert "100.0% truncated at 3" in result.stderr


def test_train_flags_override_the_config_file(command, scenes, encoder, tmp_path):
    (tmp_path / "run.toml").write_text(
        f'method = "show-tell"\nout = "model"\nencoder = "{encoder}"\n'
        "learning-rate = 0.5\nwidth = 8\nsteps = 1\n"
    )
    assert command("train", "--width", 12, scenes, "--config", tmp_path / "run.toml").exit_code == 0
    config = read_config(tmp_path / "model")
    assert config.method == "show-tell"
    assert config.model_config["width"] == 12
    assert config.recipe["learning_rate"] == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method nic", "no method 'nic'"),
        ("--method scst", "Name one with --from"),
        ("--widht 3", "Did you mean width?"),
        ("--baseline greedy", "transformer has no setting 'baseline'"),
        ("--resume --seed 1", "no setting 'resume'"),
        ("--minutes 0", "minutes cannot be '0'"),
        ("--minutes nan", "minutes cannot be"),
        ("--epochs many", "epochs cannot be 'many'"),
        ("--width 30", "multiple of twice the heads"),
        ("--method scst --from MODEL --reward spice", "reward cannot be 'spice'"),
        ("--method scst --from MODEL --samples 1", "samples of 2 or more"),
        ("--method up-down --from MODEL", "has the architecture show-tell"),
        ("--from MODEL --width 64", "has --width 32, which a run with --from cannot change"),
        ("--from MODEL --encoder other", "keeps its own encoder"),
        ("--from /no/such/model", "no such model directory"),
        ("--config /no/such.toml", "/no/such.toml"),
    ],
)
def test_train_refuses_invalid_flags_before_reading_data(command, train, tmp_path, flags, message):
    flags = flags.replace("MODEL", str(train.once("show-tell"))).split()
    result = command("train", tmp_path / "no data", "--out", tmp_path / "m", *flags)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "m").exists()


def test_eval_scores_the_images_that_training_held_out(command, train, scenes, tmp_path):
    model = train.once("show-tell")
    renamed = shutil.copytree(scenes, tmp_path / "renamed")
    save_scenes(renamed, range(500, 520))
    result = command("eval", model, renamed, "--json", "--output", tmp_path / "captions.jsonl")
    scores = json.loads(result.stdout)
    assert "images:20|" in scores["signature"] and scores["seen"] == 1
    assert scores["Bleu_4"] > 0.85 and 1 < scores["perplexity"] < 1.5
    rescored = json.loads(command("score", tmp_path / "captions.jsonl", renamed, "--json").stdout)
    assert (rescored["CIDEr"], rescored["signature"]) == (scores["CIDEr"], scores["signature"])

    repeated = command("eval", model, renamed, "--output", tmp_path / "captions.jsonl")
    assert repeated.exit_code == 2 and "--overwrite" in repeated.stderr
    splits = [set(cutline.evaluate(model, scenes, split=name).images) for name in ("train", "dev", "test")]
    assert [len(images) for images in splits] == [160, 20, 20] and len(set.union(*splits)) == 200


def test_eval_scores_unseen_images_of_another_dataset_with_an_ensemble(command, train, tmp_path):
    data = save_scenes(tmp_path, [*range(600, 605), *range(20)])
    result = command("eval", train.once("show-tell"), train.once("up-down"), data)
    split_assignments = read_splits(train.once("show-tell"))
    splits = [split_assignments.get(compute_digest(path.read_bytes())) for path in data.glob("*.png")]
    trained_count = splits.count("train")
    assert 0 < trained_count <= 20
    assert f"Excluded {trained_count} of 25 images that the model was trained on" in result.stderr
    assert f"images:{25 - trained_count}|" in result.stdout and "Perplexity" in result.stdout
    refused = command("eval", train.once("show-tell"), data, "--split", "test")
    assert refused.exit_code == 2 and "has no test split" in refused.stderr


def test_perplexity_is_per_token_and_counts_eos(train, load, scenes):
    captioner = load(train.once("show-tell"))
    captioner.model.lm_head.weight.zero_()
    captioner.model.lm_head.bias.zero_()
    captioner.model.lm_head.bias[0] = 1
    # Each caption has six words and EOS, which alone has a logit of 1.
    softmax_denominator = len(captioner.model.tokenizer) - 1 + math.e
    expected = softmax_denominator / math.exp(1 / 7)
    assert cutline.evaluate(captioner, scenes)["perplexity"] == pytest.approx(expected)


def test_methods_lists_every_method_and_its_settings(command):
    assert [row["name"] for row in json.loads(command("methods", "--json").stdout)] == list(METHOD_CATALOG)
    assert "--baseline" in command("methods", "scst").stdout
    assert "--attention-width" in command("methods", "up-down").stdout


def test_evaluate_uses_the_same_test_split_for_a_pretrained_model(train, load, pretrained, scenes):
    scores = cutline.evaluate(load(pretrained), scenes, split="test", max_length=3)
    assert scores.images == cutline.evaluate(train.once("show-tell"), scenes).images


def test_example_method_in_the_manual_learns(train, load, held_out_examples, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/adding-a-method.md").read_text()
    module = ModuleType("cutline.methods.recurrent.show_tell")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(page.split("```python")[1].split("```")[0], vars(module))
    captioner = load(train(tmp_path, steps=150))
    assert type(captioner.model) is module.METHOD.model_class
    assert captioner.caption(held_out_examples[0].image).text == held_out_examples[0].caption
