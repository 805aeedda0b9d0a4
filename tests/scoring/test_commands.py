import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import cutline
from cutline.cli import main

REFERENCES = {1: ["A dog runs on the sand.", "A wet dog."], 2: ["A cat naps on a rug."], 3: ["Two owls."]}
GOOD = {1: "A dog runs on sand.", 2: "A cat naps on a mat.", 3: "Two owls."}
POOR = {1: "A man with a", 2: "A rug.", 3: "A barn."}


def to_result_rows(captions):
    return [{"image_id": image, "caption": caption} for image, caption in captions.items()]


@pytest.fixture(autouse=True)
def caption_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [(image, caption) for image, captions in REFERENCES.items() for caption in captions]
    coco = {
        "images": [{"id": image} for image in REFERENCES],
        "annotations": [
            {"id": index, "image_id": image_id, "caption": caption}
            for index, (image_id, caption) in enumerate(pairs)
        ],
    }
    for name, data in (("good", to_result_rows(GOOD)), ("poor", to_result_rows(POOR)), ("refs", coco)):
        Path(f"{name}.json").write_text(json.dumps(data))


def run_command(command, exit_code=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_score_json_is_flat_and_on_coco_caption_scale():
    scores = cutline.score(GOOD, REFERENCES)
    assert json.loads(run_command("score good.json refs.json --json").stdout) == {
        **scores,
        "signature": scores.signature,
    }


def test_score_table_multiplies_by_100():
    lines = run_command("score good.json refs.json --metrics ROUGE").stdout.splitlines()
    assert lines[0].split() == ["ROUGE-L", f"{100 * cutline.score(GOOD, REFERENCES)['ROUGE_L']:.2f}"]
    assert lines[-1].startswith("cutline:1|images:3|refs:1-2|")


def test_score_prints_intervals():
    output = json.loads(run_command("score good.json refs.json --json --intervals").stdout)
    assert output["CIDEr_low"] < output["CIDEr"] < output["CIDEr_high"]
    assert "95% interval" in run_command("score good.json refs.json --intervals").stdout


def test_score_prints_per_image_rows():
    output = list(map(json.loads, run_command("score poor.json refs.json --per-image").stdout.splitlines()))
    assert [row["image"] for row in output] == ["1", "2", "3"]
    assert (output[0]["invented_objects"], output[0]["bad_endings"]) == (["person"], 1)


def test_score_exits_1_if_result_is_error():
    Path("part.json").write_text(
        json.dumps([*to_result_rows(GOOD)[:2], {"image_id": 3, "error": "the file is empty"}])
    )
    output = json.loads(run_command("score part.json refs.json --json", exit_code=1).stdout)
    assert "images:2" in output["signature"] and "'3'" in output["notes"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score absent.json refs.json", "absent.json: No such file"),
        ("score refs.json good.json", "More than one caption"),
        ("score good.json refs.json --metrics spice", "bleu, meteor"),
        ("score good.json refs.json --boxes refs.json", "refs.json: expected a COCO instances file"),
        ("score good.json refs.json --metrics bleu --train refs.json", "--train is for the metric diversity"),
        ("compare good.json refs.json", "at least two systems"),
    ],
)
def test_commands_exit_2_on_invalid_input(command, message):
    result = run_command(command, exit_code=2)
    assert message in result.stderr and not result.stdout


def test_compare_prints_json():
    poor, good = json.loads(run_command("compare poor.json good.json refs.json --json").stdout)["systems"]
    assert (poor["name"], good["name"]) == ("poor", "good")
    assert good["CIDEr_difference"] == pytest.approx(good["CIDEr"] - poor["CIDEr"])
    assert good["CIDEr_p"] == pytest.approx(2 / 8, abs=0.05)


def test_compare_escapes_system_name_in_markdown():
    Path("good.json").rename("a|<b>.json")
    lines = run_command("compare poor.json a|<b>.json refs.json --format markdown").stdout.splitlines()
    assert lines[0] == r"|  | poor | a\|\<b\> | difference [95%] | p |"
    assert lines[1] == "| :-- | --: | --: | --: | --: |"


def test_compare_names_files_with_equal_stem_by_path():
    Path("run2").mkdir()
    Path("good.json").rename("run2/poor.json")
    assert run_command("compare poor.json run2/poor.json refs.json").stdout.split()[:2] == [
        "poor.json",
        "run2/poor.json",
    ]
