"""The match score, with the real SigLIP on drawn shapes."""

import json

import pytest
from click.testing import CliRunner
from isolation import isolated_environment  # noqa: F401
from PIL import Image, ImageDraw
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.processors import TemplateProcessing

import cutline
from cutline.cli import main
from cutline.data.readers.path_resolution import read_captions_with_paths
from cutline.encoders.encoder import DEFAULT_ENCODER
from cutline.errors import ImageError
from cutline.storage.hub import resolve_model_directory

CIRCLE_CAPTION = "A red circle."
SQUARE_CAPTION = "A blue square."


def draw_shape(shape, color):
    image = Image.new("RGB", (224, 224), "white")
    getattr(ImageDraw.Draw(image), shape)((40, 40, 184, 184), fill=color)
    return image


@pytest.fixture(scope="module")
def matcher():
    return cutline.Matcher(precision="fp32")


def test_match_many_prefers_correct_caption_and_keeps_errors_in_order(matcher):
    images = [draw_shape("ellipse", "red"), b"not an image", draw_shape("rectangle", "blue")]
    circle, error, square = matcher.match_many((image, [CIRCLE_CAPTION, SQUARE_CAPTION]) for image in images)
    assert isinstance(error, ImageError)
    assert circle[0].score > circle[1].score + 0.03
    assert square[1].score > square[0].score + 0.03
    assert circle[0].probability > 100 * circle[1].probability
    assert matcher.match(images[2], SQUARE_CAPTION).score == pytest.approx(square[1].score, abs=1e-5)


def test_match_many_accepts_single_string(matcher):
    [matches] = matcher.match_many([(draw_shape("ellipse", "red"), CIRCLE_CAPTION)])
    assert [match.caption for match in matches] == [CIRCLE_CAPTION]


def test_lone_surrogate_is_ignored(matcher):
    [[expected, actual]] = matcher.match_many(
        [(draw_shape("ellipse", "red"), [CIRCLE_CAPTION, CIRCLE_CAPTION + "\ud83d"])]
    )
    assert actual.score == pytest.approx(expected.score, abs=1e-5)


def test_long_caption_is_not_truncated(matcher):
    prefix = "This picture was made on a computer. " * 10
    [[correct, incorrect]] = matcher.match_many(
        [(draw_shape("ellipse", "red"), [prefix + CIRCLE_CAPTION, prefix + SQUARE_CAPTION])]
    )
    assert correct.score > incorrect.score


def test_siglip_2_input_is_lowercased_and_padded_with_pad_token(tmp_path):
    for file in resolve_model_directory(DEFAULT_ENCODER).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "tokenizer.json").unlink()
    tokenizer = Tokenizer(WordLevel({"<pad>": 0, "<eos>": 1, "cat": 2, "Cat": 3}))
    tokenizer.post_processor = TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer.enable_padding(pad_id=0, length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    input_rows = []

    def record_input(token_ids):
        input_rows.extend(token_ids.tolist())
        return token_ids.float()

    matcher = cutline.Matcher(tmp_path)
    matcher._text_tower = record_input
    matcher.embed_texts(["Cat"])
    assert input_rows == [tokenizer.encode("cat").ids]


def test_match_command_lists_incorrect_caption_first(tmp_path):
    for name, caption in (("a", CIRCLE_CAPTION), ("b", "A dog on a beach."), ("broken", CIRCLE_CAPTION)):
        draw_shape("ellipse", "red").save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(caption)
    (tmp_path / "broken.png").write_bytes(b"")
    result = CliRunner().invoke(main, ["match", str(tmp_path), "--json"], catch_exceptions=False)
    assert [json.loads(line)["caption"] for line in result.stdout.splitlines()] == [
        "A dog on a beach.",
        CIRCLE_CAPTION,
    ]
    assert result.exit_code == 1 and "broken.png: the file is empty" in result.stderr


@pytest.mark.parametrize("name", ["photos/000000000007.jpg", "000000000007.jpg", "7"])
def test_caption_file_resolves_image_paths(tmp_path, name):
    image = tmp_path / "photos" / "000000000007.jpg"
    image.parent.mkdir()
    image.touch()
    (tmp_path / "captions.csv").write_text(f"image,caption\n{name},{CIRCLE_CAPTION}\n")
    assert read_captions_with_paths(tmp_path / "captions.csv") == [(image, [CIRCLE_CAPTION])]
    (tmp_path / "empty").mkdir()
    with pytest.raises(cutline.CutlineError, match="none of its images"):
        read_captions_with_paths(tmp_path / "captions.csv", tmp_path / "empty")
