"""Split English captions into noun, verb and prepositional phrases with TextBlob's tagger and chunker."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cutline.text.vocabulary import split_tokens

ChunkType = Literal["NP", "VP", "PP", ""]

_CHUNK_TYPES: dict[str, ChunkType] = {"NP": "NP", "VP": "VP", "PP": "PP"}
_DETERMINER_TAGS = ("DT", "PRP$", "CD")


class Chunk(NamedTuple):
    chunk_type: ChunkType
    """A PP is the preposition alone, or "and". Empty for a token outside any phrase."""
    tokens: tuple[str, ...]
    """Lowercase tokens, as `split_tokens` returns them."""
    tags: tuple[str, ...]
    """Penn Treebank part-of-speech tags."""


def split_into_chunks(caption: str) -> list[Chunk]:
    from textblob.en import parser

    tokens = [token.lower() for token in split_tokens(caption)]
    tagged_words = parser.find_tags([token.strip() for token in tokens])
    _correct_tags(tagged_words)
    chunks: list[Chunk] = []
    for token, (word, tag, label, _) in zip(tokens, parser.find_chunks(tagged_words), strict=True):
        chunk_type = _CHUNK_TYPES.get(label[2:], "PP" if word == "and" else "")
        previous = chunks[-1] if chunks else None
        modifies_verb = label.endswith("ADVP") and previous and previous.chunk_type == "VP"
        if previous and (modifies_verb or (label.startswith("I") and chunk_type == previous.chunk_type)):
            chunks[-1] = Chunk(previous.chunk_type, (*previous.tokens, token), (*previous.tags, tag))
        else:
            chunks.append(Chunk(chunk_type, (token,), (tag,)))
    return chunks


def get_part_of_speech(word: str) -> str:
    """Return the most frequent Penn Treebank tag of `word`."""
    from textblob.en import parser

    return str(parser.find_tags([word.lower()])[0][1])


def _correct_tags(tagged_words: Sequence[list[str]]) -> None:
    """Correct, in place, tags that the context-free tagger gets wrong in common caption patterns."""
    is_singular = False
    for previous, entry, following in zip(
        [["", ""], *tagged_words], tagged_words, [*tagged_words[1:], ["", ""]], strict=False
    ):
        word, tag = entry
        if tag == "NNS" and is_singular and previous[1] == "NN":  # A girl jumps.
            entry[1] = "VBZ"
        elif word == "and" and previous[1] == following[1] == "JJ":  # A black and white dog.
            entry[1] = "JJ"
        elif (word, following[0]) in (("next", "to"), ("top", "of"), ("front", "of")) and previous[1] != "DT":
            entry[1] = "IN"
        if tag in _DETERMINER_TAGS or entry[1].startswith(("VB", "IN", "CC")):
            is_singular = word in ("a", "an", "one")
