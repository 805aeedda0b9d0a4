"""An option is applied or refused, with the same limits in Python, on the command line and over HTTP."""

import pytest
from click.testing import CliRunner

import cutline
from cutline import CutlineError
from cutline.cli import main
from cutline.cli.messages import replace_parameters


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 256, "keyword": ["red", "mat", "dog"]}, "gives 2048 hypotheses. The limit is 128"),
        ({"beam": 16, "keyword": ["red", "mat", "dog"], "keywords": "auto"}, "gives 256 hypotheses"),
        ({"beam": 65, "regions": 2}, "gives 130 hypotheses"),
        ({"beam": 64, "max_length": 500}, "The limit is 51 with `max_length=500`"),
        ({"max_length": 501}, "from 1 to 500"),
        ({"regions": 101}, "from 0 to 100"),
        ({"ban": list(map(str, range(501)))}, "at most 500 phrases"),
        ({"opening": list(map(str, range(101)))}, "at most 100 phrases"),
        ({"keyword": ["x" * 2001]}, "at most 2000 characters"),
    ],
)
def test_limits_match_across_interfaces(
    pretrained_captioner, url, http_client, create_png, tmp_path, monkeypatch, options, message
):
    with pytest.raises(CutlineError, match=message) as raised:
        pretrained_captioner.caption(create_png(), **options)

    response = http_client.post(
        f"{url}/caption/upload", files={"image": create_png()}, data={"model": "tiny/vlm", **options}
    )
    assert (response.status_code, response.json()["error"]["message"]) == (400, str(raised.value))

    image_path = tmp_path / "a.png"
    image_path.write_bytes(create_png())
    arguments = ["caption", str(image_path)]
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            arguments += [f"--{name.replace('_', '-')}", str(value)]
    monkeypatch.setattr("cutline.pipelines.captioner.load", lambda *models, **settings: pretrained_captioner)
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert replace_parameters(str(raised.value), main.commands["caption"]) in result.stderr


def test_server_accepts_values_that_library_accepts(
    trained_captioner, url, http_client, create_png, create_data_uri
):
    options = {"beam": 40, "max_length": 300, "ban": list(map(str, range(200))), "seed": 2**64}
    response = http_client.post(f"{url}/caption", json={"image": create_data_uri(), **options})
    assert response.json()["caption"] == trained_captioner.caption(create_png(), **options).text


def test_openapi_schema_shows_limits(url, http_client):
    fields = http_client.get(f"{url}/openapi.json").json()["components"]["schemas"]["CaptionRequest"][
        "properties"
    ]
    assert fields["beam"]["anyOf"][0]["maximum"] == 128
    assert fields["ban"]["anyOf"][0]["maxItems"] == 500


def test_default_beam_is_reduced_to_fit_limit(pretrained_captioner):
    assert pretrained_captioner.resolve_options(best=True, keyword=list("abcd")).beam == 8
    assert pretrained_captioner.resolve_options(best=True, keyword=list("abcde")).beam == 4


def test_batch_size_has_command_line_limit(trained_captioner, create_png):
    with pytest.raises(CutlineError, match="from 1 to 1024"):
        trained_captioner.caption_many([create_png()], batch_size=1025)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"emphasis": 2}, "`emphasis` needs a style"),
        ({"emphasis": 2, "style": "funny", "temperature": 1}, "not to sampling"),
        ({"best": True, "beam": 1}, "`beam` or `n` must be above 1"),
        ({"paragraph": True, "n": 3}, "`n` must be 1"),
        ({"keywords": "auto", "n": 1}, "omit `n`"),
        ({"detail": "no"}, "`detail` must be True or False"),
        ({"keywords": "xmp"}, "needs the path"),
    ],
)
def test_caption_refuses_option_without_effect(trained_captioner, create_png, options, message):
    with pytest.raises(CutlineError, match=message):
        trained_captioner.caption(create_png(), **options)


def test_keywords_option_uses_given_beam(trained_captioner, create_png, monkeypatch):
    beams = []
    generate = trained_captioner.model.generate

    def record_beam(features, options, keys):
        beams.append(options.beam)
        return generate(features, options, keys)

    monkeypatch.setattr(trained_captioner.model, "generate", record_beam)
    monkeypatch.setattr("cutline.pipelines.dispatcher.KeywordProposer.__init__", lambda *arguments: None)
    monkeypatch.setattr(
        "cutline.pipelines.dispatcher.KeywordProposer.propose_keywords", lambda *arguments: [["dog"]]
    )
    monkeypatch.setattr("cutline.pipelines.dispatcher.ObjectDetector", lambda device_config: None)
    assert (
        cutline.Captioner(trained_captioner.model, [], "")
        .caption(create_png(), keywords="auto", beam=1)
        .keyword
        == "dog"
    )
    assert beams == [1]


@pytest.mark.parametrize("option", [{"regions": 1}, {"paragraph": True}])
def test_seed_is_independent_of_batch_index(pretrained_captioner, create_png, monkeypatch, option):
    monkeypatch.setattr(
        "cutline.pipelines.dispatcher.PipelineDispatcher._detect_objects",
        lambda self, images: [[] for _ in images],
    )
    first, second = pretrained_captioner.caption_many(
        [create_png(), create_png()], temperature=5, seed=0, max_length=5, **option
    )
    assert first.text == second.text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"caption": "A dog.", "beam": 5}, "`beam` cannot be combined with `caption`"),
        ({"caption": "A dog.", "box": (0, 0, 9, 9)}, "`box` cannot be combined with `caption`"),
        ({"n": 3}, "`n` must be 1"),
        ({"box": (0, 0, 9, 9), "occlusion": True}, "`occlusion` cannot be combined"),
        ({"precision": "int8"}, "not to a loaded Captioner"),
    ],
)
def test_explain_refuses_option_without_effect(trained_captioner, create_png, keywords, message):
    with pytest.raises(CutlineError, match=message):
        cutline.explain(create_png(), trained_captioner, **keywords)


@pytest.mark.parametrize("option", [{"prompt": "Who?"}, {"detail": True}])
def test_explain_conditions_on_prompt(pretrained_captioner, create_png, option):
    def compute_weights(**options):
        return [
            word.weights.tolist()
            for word in cutline.explain(create_png(), pretrained_captioner, caption="A dog", **options).words
        ]

    assert compute_weights(**option) != compute_weights()
