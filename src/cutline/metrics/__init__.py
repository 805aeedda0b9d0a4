"""Caption metrics, computed as coco-caption computes them. Nothing here imports torch."""

# Valid values of `metrics`, in output order, with their display names.
METRICS = {
    "bleu": "BLEU",
    "meteor": "METEOR",
    "rouge": "ROUGE-L",
    "cider": "CIDEr",
    "diversity": "Diversity",
    "chair": "CHAIR",
}

# "coco" is coco-caption's tokenizer. "ptb" is identical for English, and also handles other languages.
# "none" only splits on whitespace.
TOKENIZERS = ("ptb", "coco", "none")
