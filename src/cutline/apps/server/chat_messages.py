"""Reduce the messages of an OpenAI chat request to one image and one prompt."""

from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from cutline.apps.server.service import decode_data_uri
from cutline.decoding.limits import MAX_CHARACTERS
from cutline.errors import CutlineError

_SYSTEM_ROLES = ("system", "developer")

IgnoredField = Annotated[Any, Field(description="Accepted. It does not affect the completion.")]


class ImageUrl(BaseModel):
    url: str = Field(description="A data URI.")
    detail: IgnoredField = None


class ContentPart(BaseModel):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[ContentPart], Field(max_length=100)] | str | None = None

    @property
    def text(self) -> str:
        texts = [part.text for part in self.content] if isinstance(self.content, list) else [self.content]
        return " ".join(filter(None, texts)).strip()

    @property
    def images(self) -> list[str]:
        urls = [part.image_url for part in self.content] if isinstance(self.content, list) else []
        return [url if isinstance(url, str) else url.url for url in urls if url]


class ChatTurn(NamedTuple):
    """Consecutive messages of one role."""

    role: str
    texts: list[str]
    images: list[str]
    """The data URIs of the turn's last message that has images."""


@dataclass(frozen=True)
class Conversation:
    """The last image of a chat, and the text about it."""

    image: bytes
    instructions: list[str]
    question: list[str]
    later_turns: list[ChatTurn]

    def build_prompt(self, default_prompt: str) -> str:
        """Return the text in the layout of the model's chat template, or "" if there is no text."""
        if not (self.instructions or self.question or self.later_turns):
            return ""
        lines = self.instructions + (self.question or [default_prompt])
        lines += [f"{turn.role.capitalize()}: {' '.join(turn.texts)}" for turn in self.later_turns]
        prompt = "\n".join(lines)
        if len(prompt) > MAX_CHARACTERS:
            raise CutlineError(
                f"the system messages and the text since the last image have {len(prompt)} characters, and "
                f"the limit is {MAX_CHARACTERS}. Shorten them, or send the image again with the question."
            )
        return prompt


def parse_conversation(messages: list[Message]) -> Conversation:
    """An image without text takes the question of the last user turn that has one."""
    if any(message.images and message.role != "user" for message in messages):
        raise CutlineError("an image_url part is supported only in a message whose role is user")
    turns = _group_turns(messages)
    image_index = max((index for index, turn in enumerate(turns) if turn.images), default=None)
    images = [] if image_index is None else turns[image_index].images
    if image_index is None or len(images) != 1:
        raise CutlineError(f"send one image, as an image_url part of a user's message, not {len(images)}")
    if turns[-1].role == "assistant":
        raise CutlineError(
            "the last message cannot be the assistant's: use options.opening to start the reply"
        )
    questions = [turn.texts for turn in turns[: image_index + 1] if turn.role == "user" and turn.texts]
    return Conversation(
        image=decode_data_uri(images[0]),
        instructions=[message.text for message in messages if message.role in _SYSTEM_ROLES and message.text],
        question=questions[-1] if questions else [],
        later_turns=turns[image_index + 1 :],
    )


def _group_turns(messages: list[Message]) -> list[ChatTurn]:
    """Return the user's and the assistant's turns, without empty messages."""
    dialogue = [
        message
        for message in messages
        if message.role not in _SYSTEM_ROLES and (message.text or message.images)
    ]
    turns = []
    for role, group in groupby(dialogue, key=lambda message: message.role):
        texts: list[str] = []
        images: list[str] = []
        for message in group:
            if message.text:
                texts.append(message.text)
            images = message.images or images
        turns.append(ChatTurn(role, texts, images))
    return turns
