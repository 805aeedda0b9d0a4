"""Python, the command line and the HTTP schema offer the same generation options."""

import subprocess
import sys
from dataclasses import fields

import pytest

from cutline import CutlineError, Options
from cutline.apps.server.schemas import CaptionOptions, CaptionRequest
from cutline.cli import main
from cutline.cli.options import drop_unset_options
from cutline.decoding.options import OPTION_SPECS

# For each option: command-line arguments, and the equivalent value in Python and JSON.
EXAMPLES = {
    "detail": (["--detail"], True),
    "prompt": (["--prompt", "Who?"], "Who?"),
    "beam": (["--beam", "2"], 2),
    "n": (["-n", "2"], 2),
    "best": (["--best"], True),
    "length_penalty": (["--length-penalty", "0.5"], 0.5),
    "min_score": (["--min-score", "-0.5"], -0.5),
    "lookahead": (["--lookahead", "0.5"], 0.5),
    "temperature": (["--temperature", "0.5"], 0.5),
    "top_k": (["--top-k", "2"], 2),
    "top_p": (["--top-p", "0.5"], 0.5),
    "seed": (["--seed", "2"], 2),
    "min_length": (["--min-length", "2"], 2),
    "max_length": (["--max-length", "2"], 2),
    "sentences": (["--sentences", "2"], 2),
    "no_repeat": (["--no-repeat", "2"], 2),
    "ban": (["--ban", "cat", "--ban", "dog"], ["cat", "dog"]),
    "opening": (["--opening", "A", "--opening", "The"], ["A", "The"]),
    "keyword": (["--keyword", "cat", "--keyword", "dog"], ["cat", "dog"]),
    "keywords": (["--keywords", "auto"], "auto"),
    "style": (["--style", "funny"], "funny"),
    "emphasis": (["--emphasis", "0.5"], 0.5),
    "box": (["--box", "1,2,3,4"], [1, 2, 3, 4]),
    "regions": (["--regions", "2"], 2),
    "paragraph": (["--paragraph"], True),
}


def resolve_overrides(overrides):
    """Return `detail`, and the resume key of the other `overrides`, which shows their types too."""
    overrides = dict(overrides)
    detail = overrides.pop("detail", False)
    return detail, Options().apply_overrides(**overrides).serialize()


def test_interfaces_offer_same_options_with_same_help():
    python_names = {field.name for field in fields(Options)} - {"per_image_options", "literal_prompt"}
    assert python_names | {"detail"} == set(CaptionOptions.model_fields) == set(OPTION_SPECS) == set(EXAMPLES)
    for name, spec in OPTION_SPECS.items():
        assert CaptionOptions.model_fields[name].description.startswith(spec.help)
        assert name == "detail" or f"{name}: {spec.help}" in Options.__doc__
        for command_name in ("caption", "bulk"):
            [flag] = [param for param in main.commands[command_name].params if param.name == name]
            assert flag.help.startswith(spec.help)


@pytest.mark.parametrize("name", EXAMPLES)
def test_interfaces_parse_option_to_same_value(name, tmp_path):
    arguments, value = EXAMPLES[name]
    expected = resolve_overrides({name: value})
    assert expected != resolve_overrides({})

    parameters = main.commands["caption"].make_context("caption", [str(tmp_path), *arguments]).params
    assert resolve_overrides(drop_unset_options({key: parameters[key] for key in OPTION_SPECS})) == expected
    assert resolve_overrides(CaptionRequest(image="", **{name: value}).to_overrides()) == expected


@pytest.mark.parametrize("name", ["length_penalty", "lookahead", "top_p", "max_length", "regions"])
def test_schema_range_equals_validated_range(name):
    schema = CaptionRequest.model_json_schema()["properties"][name]["anyOf"][0]
    for bound, step in ((schema["minimum"], -1), (schema["maximum"], 1)):
        assert getattr(Options(**{name: bound}), name) == bound
        with pytest.raises(CutlineError, match=f"`{name}` must be"):
            Options(**{name: bound + step})


def test_serialize_appends_later_field_only_if_set():
    assert Options().serialize().endswith("each=())")
    assert Options(literal_prompt=True).serialize().endswith("each=(), literal_prompt=True)")


def test_caption_help_imports_no_heavy_dependency():
    script = """
import sys
from cutline.cli import main
main(["caption", "--help"], standalone_mode=False)
assert not {"torch", "numpy", "pydantic"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--max-length WORDS" in result.stdout
