"""The dataset summary that is logged before training, and the model card that is written after it."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cutline.data.dataset import Dataset
from cutline.data.readers.captions import format_name_list
from cutline.data.writers.reports import escape_control_characters
from cutline.methods import METHOD_CATALOG
from cutline.models.caption_model import CaptionModel
from cutline.storage.checkpoint import EvaluationRecord
from cutline.storage.model_directory import SavedModelConfig
from cutline.training.monitor import LEARNING_CURVE_FILE, format_metrics

log = logging.getLogger(__name__)

_MAX_LISTED_ERRORS = 50


def report_skipped_images(dataset: Dataset) -> None:
    if dataset.image_errors:
        log.warning(
            "Skipped %s images that are missing, unreadable or failed:", f"{len(dataset.image_errors):,}"
        )
        for error in dataset.image_errors[:_MAX_LISTED_ERRORS]:
            log.warning("  %s", escape_control_characters(str(error)))
        if len(dataset.image_errors) > _MAX_LISTED_ERRORS:
            log.warning("  and %s more", f"{len(dataset.image_errors) - _MAX_LISTED_ERRORS:,}")
    if dataset.uncaptioned_names:
        log.warning("Skipped, with no caption: %s", format_name_list(dataset.uncaptioned_names))


def describe_dataset(
    dataset: Dataset, created_splits: Sequence[str], model: CaptionModel, max_tokens: int
) -> list[str]:
    """Return lines on the split sizes, caption lengths and vocabulary coverage.

    `created_splits` names the splits that this run held out because the dataset did not define them.
    """
    split_sizes = Counter(example.split or "in no split, and unused" for example in dataset.examples)
    split_descriptions = []
    for name, image_count in split_sizes.most_common():
        suffix = " (held out by this run)" if name in created_splits else ""
        split_descriptions.append(f"{image_count:,} {name}{suffix}")
    images_line = f"Images: {', '.join(split_descriptions)}"

    captions = [caption for example in dataset.get_split("train") for caption in example.captions]
    token_count = unknown_count = truncated_count = 0
    for token_ids in map(model.encode_caption, captions):
        token_count += len(token_ids)
        unknown_count += sum(token_id in model.tokenizer.special_token_ids for token_id in token_ids)
        truncated_count += len(token_ids) > max_tokens
    if not token_count:
        return [images_line, f"Vocabulary: {len(model.tokenizer):,}"]
    return [
        images_line,
        f"Captions: {len(captions):,} to train on, of {token_count / len(captions):.1f} tokens on average; "
        f"{truncated_count / len(captions):.1%} truncated at {max_tokens}",
        f"Vocabulary: {len(model.tokenizer):,}; {unknown_count / token_count:.1%} of training tokens unknown",
    ]


def format_model_card(
    config: SavedModelConfig,
    dataset_source: str,
    dataset_description: list[str],
    best_record: EvaluationRecord,
    seconds: float,
    warning: str,
) -> str:
    encoder = config.encoder
    facts = [
        f"Method: {config.method} ({METHOD_CATALOG[config.method].paper}), "
        f"with the architecture {config.architecture}",
        f"Frozen encoder: {encoder.name} ({encoder.revision or 'in this directory'})",
        f"Data: {Path(dataset_source).absolute().name}",
        *dataset_description,
        f"Training: {seconds / 60:.1f} minutes. The weights are those of step {best_record.step:,}",
        f"At that step, with greedy validation captions and metrics times 100: "
        f"{format_metrics(best_record.metrics)}",
    ]
    bullet_list = "\n".join(f"- {_escape_markdown(fact)}" for fact in facts)
    warning_paragraph = f"**Warning:** {warning}\n\n" if warning else ""
    return f"""---
library_name: cutline
pipeline_tag: image-to-text
---

# A captioner trained with Cutline

{warning_paragraph}    cutline caption photo.jpg --model THIS_DIRECTORY

{bullet_list}

`config.json` has every setting. The model describes any image in the terms of its training captions, and may
repeat those word for word. The licences of the captions, the images and the encoder apply to its use.

![The learning curve]({LEARNING_CURVE_FILE})
"""


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]", r"\\\g<0>", escape_control_characters(text))
