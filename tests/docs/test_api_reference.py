from docs.doc_parser import ROOT
from generate_api_reference import (
    NOT_CONSTRUCTED_BY_USERS,
    find_descriptions,
    format_reference,
    list_parameters,
    load_public_objects,
)

import cutline


def test_api_reference_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == format_reference(), "Run `make docs`."


def test_api_reference_covers_every_public_name_and_parameter():
    objects = load_public_objects()
    assert set(cutline.__all__) <= set(objects)
    undocumented = [
        f"{name}({parameter.name})"
        for name, member in objects.items()
        if name not in NOT_CONSTRUCTED_BY_USERS
        for parameter in list_parameters(member)
        if parameter.name not in find_descriptions(member)
    ]
    assert undocumented == []
