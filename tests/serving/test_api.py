import base64
import io
import json
from dataclasses import fields

import openai
import pytest
from browser import serve_app
from huggingface_hub import InferenceClient, constants
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image

import cutline
from cutline.apps.server import create_app
from cutline.apps.server.huggingface_api import _TaskParameters
from cutline.apps.server.schemas import CaptionOptions
from cutline.decoding.options import Options


def to_json_row(caption):
    return json.loads(json.dumps(caption.to_row()))


def create_messages(image_url, text=None):
    parts = [{"type": "image_url", "image_url": {"url": image_url}}]
    if text:
        parts.append({"type": "text", "text": text})
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def client(url, http_client):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http_client)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 3, "ban": ["red"], "keyword": ["dog", "mat"]},
        {"style": "funny"},
        {"box": [4, 4, 40, 30]},
        {"temperature": 2.0, "seed": 3, "max_length": 3},
    ],
)
def test_caption_routes_match_library(
    url, http_client, trained_captioner, create_png, create_data_uri, options
):
    expected = to_json_row(trained_captioner.caption(create_png(), **options))
    assert http_client.post(f"{url}/caption", json={"image": create_data_uri(), **options}).json() == expected
    assert (
        http_client.post(f"{url}/caption/upload", files={"image": create_png()}, data=options).json()
        == expected
    )


def test_schema_has_and_documents_every_option(url, http_client):
    names = {field.name for field in fields(Options)} - {"per_image_options", "literal_prompt"} | {"detail"}
    documented = http_client.get(f"{url}/openapi.json").json()["components"]["schemas"]["CaptionRequest"]
    assert set(CaptionOptions.model_fields) == names
    assert all(documented["properties"][name]["description"] for name in names)


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ({"image": "data:image/png;base64,AAAA"}, 422, "not an image"),
        ({"image": "data:image/png;base64,"}, 422, "empty"),
        ({"image": "data:image/png;base64,é"}, 400, "not valid base64"),
        ({"min_score": 1}, 422, "no caption scored"),
        ({"model": "other"}, 404, "mats, tiny/vlm"),
        ({"baem": 2}, 400, "baem"),
        ({"beam": 129}, 400, "limit is 128"),
        ({"ban": list(map(str, range(501)))}, 400, "at most 500"),
        ({"keywords": "xmp"}, 400, "'auto'"),
        ({"beam": 16, "keyword": ["red", "mat", "and", "dog"], "max_length": 20}, 400, "limit is 128"),
        ({"keyword": ["zebra"]}, 400, "zebra"),
        ({"style": "\ud800"}, 400, "style"),
        ({"prompt": "Why?"}, 400, "has no text input"),
    ],
)
def test_error_response_names_cause(url, http_client, create_data_uri, overrides, status, message):
    body = json.dumps({"image": create_data_uri(), **overrides})
    response = http_client.post(f"{url}/caption", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True), (
        response.text
    )


@pytest.mark.parametrize("path", ["/caption", "/caption/upload", "/v1/chat/completions", "/"])
@pytest.mark.parametrize("body", [b"{", b"[" * 100_000, b"\xff"], ids=["truncated", "nested", "binary"])
def test_routes_reject_malformed_json(url, http_client, path, body):
    assert (
        http_client.post(url + path, content=body, headers={"Content-Type": "application/json"}).status_code
        == 400
    )


def test_routes_reject_urls_and_paths(url, http_client, create_png, tmp_path):
    image_path = tmp_path / "a.png"
    image_path.write_bytes(create_png())
    for location in (str(image_path), image_path.as_uri(), f"{url}/page/icon.svg"):
        responses = [
            http_client.post(f"{url}/caption", json={"image": location}),
            http_client.post(f"{url}/v1/chat/completions", json={"messages": create_messages(location)}),
            http_client.post(url, json={"inputs": location}),
        ]
        assert all("fetches no URL and reads no path" in response.text for response in responses)
        assert http_client.post(f"{url}/caption/upload", data={"image": location}).status_code == 400
        assert "not an image" in http_client.post(url, content=location).text


def test_openai_lists_models_and_gets_captions(client, trained_captioner, create_png, create_data_uri):
    assert [(model.id, model.styles) for model in client.models.list()] == [
        ("mats", ["funny"]),
        ("tiny/vlm", []),
    ]
    best = trained_captioner.caption(create_png(), n=2, style="funny")
    response = client.chat.completions.create(
        model="mats",
        messages=create_messages(create_data_uri(), "Not read."),
        n=2,
        extra_body={"options": {"style": "funny"}},
    )
    assert [choice.message.content for choice in response.choices] == [best.text, best.alternatives[0].text]
    [truncated] = client.chat.completions.create(
        model="default", messages=create_messages(create_data_uri()), max_tokens=2
    ).choices
    assert (len(truncated.message.content.split()), truncated.finish_reason) == (2, "length")


def test_openai_retrieves_model(client, url, http_client):
    assert [client.models.retrieve(name).id for name in ("tiny/vlm", "default")] == ["tiny/vlm", "mats"]
    assert http_client.get(f"{url}/v1/models/").json()["object"] == "list"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4o")


def test_openai_accepts_negative_seed(client, create_data_uri):
    payload = {"model": "mats", "messages": create_messages(create_data_uri()), "temperature": 2, "seed": -1}
    assert (
        client.chat.completions.create(**payload).choices == client.chat.completions.create(**payload).choices
    )


def test_openai_streams_caption_and_usage(client, trained_captioner, create_png, create_data_uri):
    payload = {
        "model": "mats",
        "messages": create_messages(create_data_uri()),
        "stream_options": {"include_usage": True},
    }
    with client.chat.completions.stream(**payload) as stream:
        response = stream.get_final_completion()
    text = trained_captioner.caption(create_png()).text
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (text, "stop")
    assert response.usage.completion_tokens == len(text.split())


def test_chat_uses_last_question_and_last_image(client, pretrained_captioner, create_png, create_data_uri):
    history = [
        {"role": "system", "content": "Be brief."},
        *create_messages(create_data_uri(1), "Who?"),
        *create_messages(create_data_uri(2), "What?"),
        {"role": "assistant", "content": "A dog."},
        {"role": "user", "content": "Where is the cat?"},
    ]
    messages = history + create_messages(create_data_uri(2))
    [answer] = client.chat.completions.create(model="tiny/vlm", messages=messages, max_tokens=8).choices
    prompt = "Be brief.\nWhere is the cat?"
    expected = pretrained_captioner.caption(
        create_png(2), detail=True, prompt=prompt, min_length=1, max_length=8, sentences=0
    )
    assert (
        answer.message.content
        == expected.text
        != pretrained_captioner.caption(create_png(2), max_length=8).text
    )


def test_openai_client_raises_typed_errors(client, create_data_uri):
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4o'"):
        client.chat.completions.create(model="gpt-4o", messages=create_messages(create_data_uri()))
    with pytest.raises(openai.BadRequestError, match="send one image"):
        client.chat.completions.create(model="mats", messages=[{"role": "user", "content": "Hello"}])
    with pytest.raises(openai.UnprocessableEntityError, match="damaged image"):
        client.chat.completions.create(
            model="mats", messages=create_messages(create_data_uri()[:422]), stream=True
        )


def test_markitdown_gets_detailed_caption_with_any_model_name(
    pretrained_captioner, http_client, create_png, tmp_path
):
    from markitdown import MarkItDown

    image_path = tmp_path / "a.png"
    image_path.write_bytes(create_png())
    with serve_app(create_app({"tiny": pretrained_captioner})) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http_client)
        markdown = MarkItDown(llm_client=client, llm_model="gpt-4o").convert(image_path).markdown
    assert f"# Description:\n{pretrained_captioner.caption(image_path, detail=True).text}" in markdown


def test_hugging_face_client_gets_captions(
    url, http_client, trained_captioner, pretrained_captioner, create_png, create_data_uri, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # It would refuse loopback too.
    hub_client = InferenceClient(url, token="unused")
    text = trained_captioner.caption(create_png()).text
    assert hub_client.image_to_text(create_png()).generated_text == text
    assert (
        hub_client.chat_completion(create_messages(create_data_uri()), model="mats")
        .choices[0]
        .message.content
        == text
    )
    assert (
        next(iter(hub_client.chat_completion(create_messages(create_data_uri()), stream=True)))
        .choices[0]
        .delta.content
        == text
    )
    pretrained_output = hub_client.image_to_text(create_png(), model=f"{url}/models/tiny/vlm")
    assert pretrained_output.generated_text == pretrained_captioner.caption(create_png()).text
    with pytest.raises(HfHubHTTPError, match="not an image"):
        hub_client.image_to_text(b"hello")
    payload = {"inputs": base64.encodebytes(create_png()).decode(), "parameters": {"max_new_tokens": 3}}
    assert http_client.post(url, json=payload).json() == [
        {"generated_text": trained_captioner.caption(create_png(), max_length=3).text}
    ]


@pytest.mark.parametrize(
    ("generation", "options"),
    [
        ({"num_beams": 4, "max_new_tokens": 3, "early_stopping": True}, {"beam": 4, "max_length": 3}),
        ({"do_sample": True, "temperature": 5, "top_k": 0}, {"temperature": 5}),
        ({"do_sample": True, "top_k": 9, "top_p": 0.9}, {"temperature": 1, "top_k": 9, "top_p": 0.9}),
        ({"do_sample": True, "temperature": 0}, {"temperature": 0}),
        ({"temperature": 5, "typical_p": 1, "use_cache": True}, {"temperature": 5}),
        ({"do_sample": False, "temperature": 5, "min_length": 0}, {}),
        ({"num_beams": 2, "temperature": 1, "top_p": 1, "min_new_tokens": 4}, {"beam": 2, "min_length": 4}),
    ],
)
def test_hugging_face_route_applies_generation_parameters(
    url, http_client, trained_captioner, create_png, create_data_uri, generation, options
):
    payload = {"inputs": create_data_uri(), "parameters": {"generation_parameters": generation, "seed": 3}}
    assert _TaskParameters(generation_parameters=generation).to_overrides() == options
    expected = trained_captioner.caption(create_png(), seed=3, **options).text
    assert http_client.post(url, json=payload).json() == [{"generated_text": expected}]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"parameters": {"generation_parameters": {"typical_p": 0.5}}}, "typical_p"),
        ({"parameters": {"generation_parameters": {"repetition_penalty": 2}}}, "repetition_penalty"),
        ({"parameters": {"generation_parameters": {"early_stopping": "never"}}}, "early_stopping"),
        ({"parameters": {"generation_parameters": {"num_beams": 2}, "beam": 4}}, "beam twice"),
        ({"parameters": {"regions": 2}}, "regions"),
        ({"max_new_tokens": 2}, "max_new_tokens"),
    ],
)
def test_hugging_face_route_refuses_unsupported_parameters(url, http_client, create_data_uri, body, field):
    response = http_client.post(url, json={"inputs": create_data_uri(), **body})
    assert response.status_code == 400
    assert field in response.json()["error"]["message"]


def test_server_refuses_option_in_query_string(url, http_client, create_png):
    assert http_client.post(url, params={"max_length": 2}, content=create_png()).status_code == 400
    assert http_client.post(url, params={"api-version": "1"}, content=create_png()).status_code == 200


def test_explain_route_refuses_unknown_style(url, http_client, create_png):
    form = {"model": "tiny/vlm", "caption": "A dog.", "style": "sad"}
    response = http_client.post(f"{url}/explain", files={"image": create_png()}, data=form)
    assert response.status_code == 400
    assert "no style 'sad'" in response.text


def test_explain_heatmap_is_brightest_at_highest_weight(url, http_client, pretrained_captioner, create_png):
    payload = {"model": "tiny/vlm", "caption": "A dog runs."}
    words = http_client.post(f"{url}/explain", files={"image": create_png()}, data=payload).json()["words"]
    expected = cutline.explain(create_png(), pretrained_captioner, caption="A dog runs.")
    assert [word["text"] for word in words] == ["A", "dog", "runs."]
    word, attribution = max(zip(words, expected.words, strict=True), key=lambda pair: pair[1].weights.max())
    left, top, right, bottom = word["box"]
    heatmap = Image.open(io.BytesIO(base64.b64decode(word["light"].partition(",")[2])))
    assert (left, top, right, bottom) == expected.region_boxes[attribution.weights.argmax()]
    center_value = heatmap.getpixel((heatmap.width * (left + right) / 2, heatmap.height * (top + bottom) / 2))
    assert center_value > 0.9 * heatmap.getextrema()[1] > heatmap.getextrema()[0]
