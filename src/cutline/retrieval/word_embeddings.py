"""Word embeddings from SigLIP's text tower, in the same space as its pooled image features."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import BOX_DIM
from cutline.retrieval.siglip_scorer import Matcher
from cutline.storage.hub import read_json_config
from cutline.storage.model_files import TOKENIZER_FILE
from cutline.text.subwords import load_tokenizer

log = logging.getLogger(__name__)

_MAX_WORDS = 5000  # Embedding a word takes a third of the time of encoding an image.


def has_text_tower(encoder: PretrainedImageEncoder) -> bool:
    has_both_towers = read_json_config(encoder.directory / "config.json").get("model_type") == "siglip"
    return has_both_towers and (encoder.directory / TOKENIZER_FILE).is_file()


def compute_word_embeddings(words: Sequence[str], encoder: PretrainedImageEncoder) -> Tensor:
    """Return mean-centered, L2-normalized embeddings (len(words), feature_dim).

    The row is zero for a word that SigLIP's tokenizer cannot represent, and for all after `_MAX_WORDS`.
    """
    tokenizer = load_tokenizer(encoder.directory / TOKENIZER_FILE)
    texts_by_row = {}
    for row, word in enumerate(words[:_MAX_WORDS]):
        text = tokenizer.decode(tokenizer.encode(word.lower()).ids).strip()
        if text and "<0x" not in text:  # An out-of-vocabulary character decodes to byte tokens, as in <0xE7>.
            texts_by_row[row] = text
    word_embeddings = torch.zeros(len(words), encoder.shape[1] - BOX_DIM)
    if texts_by_row:
        log.info("Embedding %s words with SigLIP. The embeddings are cached.", f"{len(texts_by_row):,}")
        matcher = Matcher.from_device_config(encoder.device_config, encoder.directory)
        embeddings = matcher.embed_words(list(texts_by_row.values())).cpu()
        centered = embeddings - embeddings.mean(dim=0)
        word_embeddings[list(texts_by_row)] = torch.nn.functional.normalize(centered)
    return word_embeddings
