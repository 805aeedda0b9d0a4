"""Print docs/api.md, from the signatures and docstrings of the public names. Run it with `make docs`."""

import ast
import logging
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"

# By section, the paths from which users import.
SECTIONS = {
    "Captioning": ["load", "Captioner", "Captioner.caption", "Captioner.caption_many", "Caption", "Options"],
    "Training": ["train", "evaluate"],
    "Scoring": [
        "score",
        "compare",
        "COCOEvalCap",
        "CiderReward",
        "Matcher",
        "Matcher.match",
        "Matcher.match_many",
        "data.readers.read_captions",
    ],
    "Search and explanations": ["Index", "Index.images", "Index.sentences", "explain"],
    "Serving": ["apps.server.create_app"],
    "Errors": ["CutlineError", "ImageError"],
}
INTERNAL_PARAMETERS = ("self", "per_image_options", "literal_prompt")
NOT_CONSTRUCTED_BY_USERS = ("Captioner", "CutlineError", "ImageError")


def load_public_objects() -> dict[str, griffe.Object]:
    logging.getLogger("griffe").setLevel(logging.ERROR)  # It warns of documented **options.
    package = griffe.load("cutline", search_paths=[SOURCE_DIRECTORY], docstring_parser="google")
    objects = {name: package[name] for names in SECTIONS.values() for name in names}
    return {name: member.final_target if member.is_alias else member for name, member in objects.items()}


def list_parameters(member: griffe.Object) -> list[griffe.Parameter]:
    return [parameter for parameter in member.parameters if parameter.name not in INTERNAL_PARAMETERS]


def get_option_declaration(parameter: griffe.Parameter) -> list[str] | None:
    """Return the source of the default and the help text, if `parameter` is a field of `Options`."""
    default = parameter.default
    if isinstance(default, griffe.ExprCall) and str(default.function) == "_declare_option":
        return [str(argument) for argument in default.arguments[:2]]
    return None


def find_descriptions(member: griffe.Object) -> dict[str, str]:
    """Return the description of each parameter, from `Args:`, `Attributes:` or an attribute's docstring."""
    descriptions = {}
    for source in (member, member.members.get("__init__")):
        for section in source.docstring.parsed if source and source.docstring else []:
            if section.kind.value in ("parameters", "other parameters", "attributes"):
                descriptions |= {item.name.lstrip("*"): item.description for item in section.value}
    for name, attribute in member.attributes.items():
        if attribute.docstring:
            descriptions.setdefault(name, attribute.docstring.value)
    for parameter in list_parameters(member):
        if declaration := get_option_declaration(parameter):
            descriptions[parameter.name] = ast.literal_eval(declaration[1])
    return descriptions


def format_signature(name: str, member: griffe.Object) -> str:
    parts = []
    has_star = False
    for parameter in list_parameters(member):
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            parts.append("*")
            has_star = True
        if parameter.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        elif parameter.default is None:
            parts.append(parameter.name)
        else:
            declaration = get_option_declaration(parameter)
            parts.append(f"{parameter.name}={declaration[0] if declaration else parameter.default}")
    return f"{name}({', '.join(parts)})"


def format_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def format_object(name: str, member: griffe.Object) -> Iterator[str]:
    """Yield the Markdown blocks for one class or function."""
    yield f"### `{name}`"
    if name not in NOT_CONSTRUCTED_BY_USERS:
        yield f"```text\n{textwrap.fill(format_signature(name, member), 100, subsequent_indent='    ')}\n```"
    sections = member.docstring.parsed if member.docstring else []
    if member.is_class and (constructor := member.members.get("__init__")) and constructor.docstring:
        sections = [*sections, *constructor.docstring.parsed]
    yield from (section.value for section in sections if section.kind.value == "text")
    descriptions = find_descriptions(member)
    names = [parameter.name for parameter in list_parameters(member) if parameter.name in descriptions]
    if not member.is_class:  # Also the keywords that **options takes.
        names = list(descriptions)
    if names and name not in NOT_CONSTRUCTED_BY_USERS:
        rows = [f"| `{name}` | {format_cell(descriptions[name])} |" for name in names]
        yield "\n".join(["| Parameter | Description |", "|---|---|", *rows])
    for section in sections:
        if section.kind.value in ("returns", "yields"):
            text = " ".join(item.description for item in section.value)
            yield f"**{section.kind.value.capitalize()}:** {format_cell(text)}"
        elif section.kind.value == "raises":
            for item in section.value:
                yield f"**Raises** `{item.annotation}`: {format_cell(item.description)}"


def format_reference() -> str:
    objects = load_public_objects()
    blocks = ["# Python API", "Every name is an attribute of `cutline`. `make docs` generates this page."]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += format_object(name, objects[name])
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(format_reference(), end="")
