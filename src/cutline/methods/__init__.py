"""The registry of captioning methods.

Each method has an entry in `METHOD_CATALOG` and in `_METHOD_MODULES`. Its module defines `METHOD`, and is
imported on demand, so that listing the methods does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from cutline.errors import CutlineError

if TYPE_CHECKING:
    from cutline.training.method import MethodSpec

DEFAULT_METHOD = "transformer"

_NEEDS_CAPTIONED_IMAGES = "captioned images"
_NEEDS_STYLE_TEXT = "and --style NAME=FILE with a sentence on each line"
_NEEDS_ENGLISH_CAPTIONS = "images with English captions"


class MethodInfo(NamedTuple):
    paper: str
    summary: str
    """What the method is, and when to choose it."""
    needs: str = _NEEDS_CAPTIONED_IMAGES
    """The required training inputs, as `cutline methods` prints them."""


METHOD_CATALOG = {
    "transformer": MethodInfo(
        "Vaswani et al., 2017", "A Transformer decoder. The default, for the best captions."
    ),
    "scst": MethodInfo(
        "Rennie et al., 2017",
        "Self-critical training with a metric as the reward. To improve a trained model's scores.",
        f"{_NEEDS_CAPTIONED_IMAGES}, and --from an autoregressive model",
    ),
    "adapter": MethodInfo(
        "Hu et al., 2022",
        "LoRA fine-tuning of the pretrained model. For a few hundred images, or to keep its knowledge.",
        f"{_NEEDS_CAPTIONED_IMAGES}, and --from default",
    ),
    "show-tell": MethodInfo(
        "Vinyals et al., 2015", "An LSTM whose first input is the image. For a quick first result."
    ),
    "soft-attention": MethodInfo(
        "Xu et al., 2015", "An LSTM with soft attention over regions. For attention maps."
    ),
    "hard-attention": MethodInfo(
        "Xu et al., 2015", "An LSTM that samples one region per word. To study hard attention."
    ),
    "up-down": MethodInfo(
        "Anderson et al., 2018",
        "An attention LSTM and a language LSTM. For detected objects (--encoder DETR) or a grid.",
    ),
    "adaptive-attention": MethodInfo(
        "Lu et al., 2017", "Attention with a visual sentinel. To see which words needed the image."
    ),
    "sca-cnn": MethodInfo(
        "Chen et al., 2017", "Attention over channels and positions. To attend inside the encoder."
    ),
    "semantic-attention": MethodInfo(
        "You et al., 2016", "Attention over detected words. To see which tag led to which word."
    ),
    "scn": MethodInfo(
        "Gan et al., 2017", "Detected tags compose the cell's weights. For tags beside good captions."
    ),
    "glstm": MethodInfo(
        "Jia et al., 2015", "An LSTM with a guidance vector at every step. For good captions without regions."
    ),
    "attributes": MethodInfo(
        "Wu et al., 2016", "An LSTM conditioned only on detected words. For an interpretable bottleneck."
    ),
    "alignment": MethodInfo(
        "Karpathy and Fei-Fei, 2015",
        "Aligns words with regions, and generates with an RNN. For grounding and search.",
    ),
    "m-rnn": MethodInfo(
        "Mao et al., 2015", "An RNN with late image fusion. For the smallest neural baseline."
    ),
    "minds-eye": MethodInfo(
        "Chen and Zitnick, 2015",
        "An RNN that reconstructs image features from words. To caption and search with one model.",
    ),
    "visual-concepts": MethodInfo(
        "Fang et al., 2015",
        "Detects words, generates with n-grams, then re-ranks. For its components, and DMSM.",
    ),
    "retrieval": MethodInfo(
        "Devlin et al., 2015",
        "Retrieves the consensus caption of the nearest images. For no training, or to re-rank.",
    ),
    "phrase": MethodInfo(
        "Lebret et al., 2015",
        "Joins phrases that match the image. To use only phrases from the training captions.",
        _NEEDS_ENGLISH_CAPTIONS,
    ),
    "template": MethodInfo(
        "Kulkarni et al., 2011",
        "Fills a template with objects and spatial relations. For captions of one fixed form.",
        _NEEDS_ENGLISH_CAPTIONS,
    ),
    "cdb-lstm": MethodInfo(
        "Zhang et al., 2017", "Generates left and right from a keyword. For captions built around one word."
    ),
    "stylenet": MethodInfo(
        "Gan et al., 2017",
        "A factored LSTM. For styles from text that has no images.",
        f"{_NEEDS_CAPTIONED_IMAGES}, {_NEEDS_STYLE_TEXT}",
    ),
    "semstyle": MethodInfo(
        "Mathews et al., 2018",
        "Predicts terms, then a sentence from them. For styles far from captions, such as novels.",
        f"{_NEEDS_ENGLISH_CAPTIONS}, {_NEEDS_STYLE_TEXT}",
    ),
    "style-factual": MethodInfo(
        "Chen et al., 2018",
        "Gates between factual and styled weights. For styles that have images.",
        f"{_NEEDS_CAPTIONED_IMAGES}, and --style NAME=FILE with styled captions of them",
    ),
    "voice": MethodInfo(
        "Hu et al., 2022",
        "A LoRA style adapter for the pretrained model. For any photo, from a text file.",
        "--from default, " + _NEEDS_STYLE_TEXT,
    ),
    "dense": MethodInfo(
        "Johnson et al., 2016",
        "Detects regions and captions each. For your own kinds of region.",
        "images with boxes and their phrases",
    ),
    "paragraph": MethodInfo(
        "Krause et al., 2017",
        "A hierarchical RNN over sentences and words. For long descriptions.",
        "images with paragraphs",
    ),
    "actor-critic": MethodInfo(
        "Ren et al., 2017",
        "An embedding reward, with lookahead decoding. To learn from images that have no captions.",
        f"{_NEEDS_CAPTIONED_IMAGES}; or any images, --from a trained model, and --reward siglip",
    ),
    "show-adapt-tell": MethodInfo(
        "Chen et al., 2017",
        "Adversarial domain adaptation. For a new domain that has images and sentences, but no pairs.",
        "images, --text with sentences, and --from a trained model",
    ),
    "poem": MethodInfo(
        "Liu et al., 2018",
        "A generator and two discriminators. For poems instead of descriptions.",
        "images and --text with poems, or images whose captions are poems",
    ),
    "ngram": MethodInfo(
        "Kneser and Ney, 1995",
        "A language model that ignores the image. For the lower bound in a results table.",
    ),
}

# Each method's module, relative to this package.
_METHOD_MODULES = {
    "adaptive-attention": "attention.adaptive_attention",
    "hard-attention": "attention.hard_attention",
    "sca-cnn": "attention.sca_cnn",
    "soft-attention": "attention.soft_attention",
    "transformer": "attention.transformer",
    "up-down": "attention.up_down",
    "ngram": "classical.ngram",
    "phrase": "classical.phrase",
    "retrieval": "classical.retrieval",
    "template": "classical.template",
    "attributes": "concepts.attributes",
    "scn": "concepts.scn",
    "semantic-attention": "concepts.semantic_attention",
    "visual-concepts": "concepts.visual_concepts",
    "adapter": "lora.fine_tuning",
    "voice": "lora.style_lora",
    "alignment": "recurrent.alignment",
    "cdb-lstm": "recurrent.cdb_lstm",
    "glstm": "recurrent.glstm",
    "m-rnn": "recurrent.m_rnn",
    "minds-eye": "recurrent.minds_eye",
    "show-tell": "recurrent.show_tell",
    "dense": "regions.dense",
    "paragraph": "regions.paragraph",
    "actor-critic": "rl.actor_critic",
    "poem": "rl.poem",
    "scst": "rl.scst",
    "show-adapt-tell": "rl.show_adapt_tell",
    "semstyle": "style.semstyle",
    "style-factual": "style.style_factual",
    "stylenet": "style.stylenet",
}


def find_method(name: str) -> "MethodSpec":
    """Import the module of the method `name`, and return its `METHOD`."""
    if name not in METHOD_CATALOG:
        raise CutlineError(f"there is no method {name!r}. The methods are {', '.join(METHOD_CATALOG)}.")
    method: MethodSpec = import_module(f"{__name__}.{_METHOD_MODULES[name]}").METHOD
    return method
