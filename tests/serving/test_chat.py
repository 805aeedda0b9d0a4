"""Each field of a chat request is applied or refused. The client is the real `openai` package."""

import openai
import pytest
import torch
from browser import serve_app
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from cutline.apps.server import chat_request, create_app
from cutline.decoding.decoder import DecoderOutput
from cutline.models.pretrained.smolvlm import BRIEF_OPTIONS, DETAILED_OPTIONS, SmolVLM
from cutline.pipelines.captioner import Captioner

SCRIPT = (
    "A dog sits on the mat. The cat runs with a man. A woman and the red dog sit on a table. "
    "Two cats run. It is."
)
TOOL = {"type": "function", "function": {"name": "get_weather"}}


class ScriptedState(list):
    def select_rows(self, rows):
        return ScriptedState(self[row] for row in rows)


class ScriptedModel(SmolVLM):
    """Prefers the next token of `SCRIPT` and then the EOS token, and records its options."""

    def __init__(self, model):
        self.__dict__.update(model.__dict__)
        self._script = [*self.tokenizer.encode(SCRIPT), self.tokenizer.eos_token_id]

    def init_state(self, features, options):
        self.last_options = options
        return ScriptedState([0] * len(features))

    def decode_step(self, token_ids, state):
        targets = torch.tensor([self._script[min(index, len(self._script) - 1)] for index in state])
        logits = 30.0 * torch.nn.functional.one_hot(targets, len(self.tokenizer))
        return DecoderOutput(logits[:, None], ScriptedState(index + 1 for index in state))

    def compute_logits(self, hidden):
        return hidden


@pytest.fixture(scope="module")
def scripted_model(pretrained_captioner):
    return ScriptedModel(pretrained_captioner.model)


@pytest.fixture(scope="module")
def create_completion(scripted_model, trained_captioner, http_client, create_data_uri):
    def send_request(text=None, before=(), after=(), model="scripted", **fields):
        content = [{"type": "image_url", "image_url": {"url": create_data_uri(), "detail": "auto"}}]
        if text:
            content.append({"type": "text", "text": text})
        messages = [*before, {"role": "user", "content": content}, *after]
        return client.chat.completions.create(model=model, messages=messages, **fields)

    with serve_app(
        create_app({"scripted": Captioner(scripted_model, [], ""), "mats": trained_captioner})
    ) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http_client)
        yield send_request


def get_reply(completion):
    [choice] = completion.choices
    return choice.message.content, choice.finish_reason


@pytest.mark.parametrize("text", ["What is here?", DETAILED_OPTIONS.prompt])
def test_chat_large_max_tokens_is_not_cut_at_three_sentences(create_completion, scripted_model, text):
    assert get_reply(create_completion(text, max_tokens=4096)) == (SCRIPT, "stop")
    assert scripted_model.last_options.max_length == 500


def test_chat_finish_reason_is_length_when_server_ends_reply(create_completion):
    three_sentences = SCRIPT[: SCRIPT.index(" Two")]
    assert get_reply(create_completion(DETAILED_OPTIONS.prompt)) == (three_sentences, "length")
    assert get_reply(create_completion("Why?", max_tokens=9, max_completion_tokens=3)) == (
        "A dog sits",
        "length",
    )
    assert get_reply(create_completion("Why?")) == (SCRIPT, "stop")
    assert get_reply(create_completion()) == ("A dog sits on the mat.", "stop")


@pytest.mark.parametrize("stop", [" The cat", ["woman", "\nThe"]])
def test_chat_stop_truncates_reply(create_completion, stop):
    assert get_reply(create_completion("Why?", stop=stop, max_tokens=16)) == (
        "A dog sits on the mat.",
        "stop",
    )
    chunks = create_completion("Why?", stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "A dog sits on the mat."


@pytest.mark.parametrize("role", ["system", "developer"])
def test_chat_system_message_is_applied_or_refused(create_completion, scripted_model, role):
    instruction = [{"role": role, "content": "Reply in French."}]
    create_completion("Why?", before=instruction, max_tokens=2)
    assert scripted_model.last_options.prompt == "Reply in French.\nWhy?"
    create_completion(before=instruction, max_tokens=2)
    assert scripted_model.last_options.prompt == f"Reply in French.\n{BRIEF_OPTIONS.prompt}"
    with pytest.raises(openai.BadRequestError, match="system message"):
        create_completion(before=instruction, model="mats")


EXCHANGE = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "A cat."}]
FOLLOW_UP = [{"role": "assistant", "content": "A dog."}, {"role": "user", "content": "Its color?"}]


@pytest.mark.parametrize(
    ("text", "before", "after", "expected_prompt"),
    [
        ("What?", EXCHANGE, FOLLOW_UP, "What?\nAssistant: A dog.\nUser: Its color?"),
        (None, [], FOLLOW_UP, f"{BRIEF_OPTIONS.prompt}\nAssistant: A dog.\nUser: Its color?"),
        ("What?", EXCHANGE * 400, [], "What?"),
        (None, EXCHANGE, [], "Who?"),
    ],
)
def test_chat_prompt_has_exchanges_since_last_image(
    create_completion, scripted_model, text, before, after, expected_prompt
):
    create_completion(text, before=before, after=after, max_tokens=2)
    assert scripted_model.last_options.prompt == expected_prompt


def test_chat_default_prompt_text_bypasses_soft_prompt(create_completion, scripted_model):
    create_completion(BRIEF_OPTIONS.prompt, max_tokens=2)
    assert scripted_model.last_options.literal_prompt


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": TOOL}, "tool_choice"),
        ({"functions": [TOOL["function"]], "function_call": TOOL["function"]}, "function_call"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"7": -100}}, "logit_bias"),
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"store": True}, "store"),
        ({"stop": "\n"}, "line break"),
        ({"extra_body": {"style": "funny"}}, "style"),
        ({"extra_body": {"options": {"regions": 2}}}, "regions"),
        ({"extra_body": {"options": {"prompt": "Who?"}}}, "prompt twice"),
        ({"temperature": 1, "extra_body": {"options": {"temperature": 2}}}, "temperature twice"),
        ({"after": [{"role": "assistant", "content": "It is"}]}, "options.opening"),
        ({"after": FOLLOW_UP * 100}, "send the image again"),
        ({"after": [{"role": "tool", "content": "Rain", "tool_call_id": "1"}]}, "role"),
    ],
)
def test_chat_refuses_unsupported_field(create_completion, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        create_completion("Why?", **fields)
    assert raised.value.type == "invalid_request_error"


def test_chat_accepts_neutral_values(create_completion):
    completion = create_completion(
        user="ann",
        metadata={"job": "7"},
        n=1,
        top_p=1,
        temperature=0,
        frequency_penalty=0.0,
        presence_penalty=0,
        logprobs=False,
        logit_bias=None,
        stop=[],
        response_format={"type": "text"},
        tools=[TOOL],
        tool_choice="auto",
        parallel_tool_calls=True,
    )
    assert get_reply(completion) == get_reply(create_completion())


def test_chat_field_tables_use_openai_names():
    known_names = {*chat_request.ChatRequest.model_fields, *chat_request._NEUTRAL_VALUES}
    assert known_names - set(CompletionCreateParamsStreaming.__annotations__) == {"options", "top_k"}
