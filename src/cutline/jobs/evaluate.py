"""`cutline.evaluate`: caption a split of a dataset, and score the captions."""

import logging
import os
from collections.abc import Sequence
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cutline.data.dataset import Dataset, Example, StrPath, read_dataset
from cutline.data.image_storage import ImageFile
from cutline.data.readers import CaptionedImage, CaptionSet, CaptionSource
from cutline.data.readers.captions import normalize_split_name
from cutline.data.splits import SplitAssignments, create_missing_splits
from cutline.decoding.options import Options
from cutline.errors import CutlineError, ImageError
from cutline.jobs.features import cache_features
from cutline.jobs.report import report_skipped_images
from cutline.metrics import scoring
from cutline.metrics.corpus import AlignedCorpus
from cutline.metrics.recall import add_recall, compute_caption_ranks, compute_image_ranks
from cutline.metrics.scores import Scores
from cutline.models.caption_model import AutoregressiveModel, CaptionModel
from cutline.models.likelihood_scorer import LikelihoodScorer
from cutline.pipelines.captioner import Captioner, load
from cutline.pipelines.model_loading import ModelName, load_image_text_scorer, resolve_scorer_directory
from cutline.retrieval.embedding_store import TEXT_PRIOR_IMAGE_COUNT, EmbeddingStore
from cutline.retrieval.scorer import ImageTextScorer
from cutline.retrieval.siglip_scorer import Matcher
from cutline.runtime.device import DeviceConfig, select_device_config
from cutline.storage.model_directory import read_config, read_splits
from cutline.training.config import Recipe
from cutline.training.distributed import DistributedContext
from cutline.training.validation import compute_likelihoods, compute_perplexity

log = logging.getLogger(__name__)

_CONDITIONING_OPTIONS = ("prompt", "style", "box")
"""Options that change the model's input, and with it the likelihood of the references."""
_ROWS_PER_IMAGE = 3


def evaluate(
    model: Captioner | ModelName | Sequence[ModelName],
    data: CaptionSource,
    *,
    split: str | None = None,
    images: StrPath | None = None,
    splits: StrPath | None = None,
    limit: int | None = None,
    rerank: ModelName | None = None,
    recall: bool = False,
    likelihood: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> Scores:
    """Caption one split of a dataset, and score the captions against its references.

    Images that the model was trained on are excluded, unless `split` is "train".

    Args:
        model: A loaded `Captioner`, a model's name or directory, or a sequence of them for an ensemble.
        data: The dataset: a directory, a caption file, or a mapping from image paths to captions.
        split: "train", "val", "test" or "all". Defaults to "test", or to "all" if the dataset has no splits
            and is not the one that the model held images out of.
        images: The directory of the images that a caption file names, if they are not near that file.
        splits: Another dataset, a table, or lists of file names that assign the images to splits.
        limit: The maximum number of images to score. The sample is the same on every call.
        rerank: "siglip" or a model that reranks the candidate captions, as for `cutline.load`.
        recall: If True, score image-text retrieval as `cutline.Index` performs it, instead of captions.
        likelihood: With `recall`, rank by caption likelihood even if the model has an image-text scorer.
        device: The device, as for `cutline.load`. Not accepted with a loaded `Captioner`.
        precision: The numeric precision, as for `cutline.load`. Not accepted with a loaded `Captioner`.
        **options: Generation options, as for `Captioner.caption`, except `regions`.

    Returns:
        The scores of `cutline.score`, with "perplexity" for an autoregressive model unless `prompt`, `style`
        or `box` is set. With `recall`, the retrieval scores instead.

    Raises:
        CutlineError: If an argument would have no effect, or the split has no image to score.
    """
    _validate_arguments(model, limit, rerank, recall, likelihood, (device, precision), options)
    dataset = read_dataset(data, images, splits)
    if isinstance(model, Captioner):
        captioner = model
    elif recall:
        return _evaluate_recall(
            model, dataset, split, limit, likelihood, select_device_config(device, precision)
        )
    else:
        captioner = load(model, rerank=rerank, device=device, precision=precision)
    generation_options = captioner.resolve_options(**options)
    model_directories = list(captioner.model_directories)
    if rerank:
        model_directories.append(resolve_scorer_directory(rerank))
    train_examples, notes = _select_examples(dataset, split, limit, model_directories)
    train_captions = {str(index): example.captions for index, example in enumerate(train_examples)}
    captions = _generate_captions(captioner, dataset, generation_options)
    examples = _get_readable_examples(dataset)

    perplexity: dict[str, float] = {}
    if isinstance(captioner.model, AutoregressiveModel):
        defaults = captioner.model.get_default_options()
        overridden_names = [
            name
            for name in _CONDITIONING_OPTIONS
            if getattr(generation_options, name) != getattr(defaults, name)
        ]
        if overridden_names:
            notes.append(f"Perplexity is omitted: it cannot be conditioned on `{overridden_names[0]}`.")
        else:
            perplexity = _measure_perplexity(captioner.model, examples)

    names = [example.name for example in examples]
    references = CaptionSet(
        dataset.source, [CaptionedImage(example.name, captions=example.captions) for example in examples]
    )
    failed_names = [error.name for error in dataset.image_errors]
    corpus = AlignedCorpus(names, references, [captions], failed_names, notes=notes)
    # A single image gives CIDEr no document frequencies, so they come from the training captions.
    frequencies = train_captions if len(examples) == 1 and len(train_captions) > 1 else None
    [scores] = scoring.score_corpus(
        corpus, scoring.ScoringConfig(train=train_captions or None, frequencies=frequencies)
    )
    scores.update(perplexity)
    return scores


def _validate_arguments(
    model: object,
    limit: int | None,
    rerank: ModelName | None,
    recall: bool,
    likelihood: bool,
    device_options: tuple[str, str],
    options: dict[str, Any],
) -> None:
    """Refuse the arguments of `evaluate` that could have no effect."""
    is_loaded = isinstance(model, Captioner)
    if recall and (is_loaded or rerank or any(value is not None for value in options.values())):
        raise CutlineError("`recall=True` takes a model's name, and no `rerank` or generation options.")
    if likelihood and not recall:
        raise CutlineError("`likelihood=True` requires `recall=True`.")
    if rerank and is_loaded:
        raise CutlineError("`rerank` cannot change a loaded model. Pass it to cutline.load.")
    if is_loaded and device_options != ("auto", "auto"):
        raise CutlineError(
            "`device` and `precision` cannot change a loaded model. Pass them to cutline.load."
        )
    if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
        raise CutlineError(f"`limit` must be an integer of 1 or more, not {limit!r}.")
    if options.get("regions"):
        raise CutlineError(
            "`regions` is not supported by evaluate, which scores one caption for each image. "
            "Use `box` for one region, or `paragraph=True` for a description of several."
        )


def _generate_captions(captioner: Captioner, dataset: Dataset, options: Options) -> list[str]:
    """Return the caption of each example. Examples that fail move to `dataset.image_errors`."""
    examples = dataset.examples
    # A path, where there is one, also gives access to the image's XMP sidecar.
    sources = (
        example.image.path if isinstance(example.image, ImageFile) else example.image.read_bytes()
        for example in examples
    )
    results = chain.from_iterable(captioner.iter_caption_batches(sources, options))
    progress = tqdm(results, "captions", len(examples), leave=False, unit="image", disable=None)
    texts = []
    dataset.examples = []
    for example, caption in zip(examples, progress, strict=True):
        if caption.error is None:
            dataset.examples.append(example)
            texts.append(caption.text)
        else:
            dataset.image_errors.append(ImageError(example.name, caption.error))
    return texts


def _measure_perplexity(model: CaptionModel, examples: list[Example]) -> dict[str, float]:
    dataset = Dataset("", examples)
    read_features = cache_features(dataset, model.encoder, DistributedContext(model.device_config))
    if dataset.image_errors:  # The file has changed since it was captioned.
        raise dataset.image_errors[0]
    batch_size = max(1, model.max_decoder_rows // _ROWS_PER_IMAGE)
    likelihoods = []
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        with model.device_config.acquire_compute_lock():
            likelihoods += compute_likelihoods(model, batch, read_features(batch))
    return compute_perplexity(likelihoods)


def _evaluate_recall(
    model: ModelName | Sequence[ModelName],
    dataset: Dataset,
    split: str | None,
    limit: int | None,
    likelihood: bool,
    device_config: DeviceConfig,
) -> Scores:
    name, *other_names = [model] if isinstance(model, str | os.PathLike) else model
    if other_names:
        raise CutlineError("`recall=True` scores one model at a time.")
    embedding_store = EmbeddingStore(*load_image_text_scorer(name, device_config, likelihood))
    model_directory = resolve_scorer_directory(name)
    train_examples, notes = _select_examples(dataset, split, limit, [model_directory])
    for note in notes:
        log.warning(note)
    dataset.exclude_images(
        embedding_store.add_images({example.digest: example.image for example in dataset.examples})
    )
    examples = _get_readable_examples(dataset)
    prior_images = {
        example.digest: example.image
        for example in _sample_by_digest(train_examples or examples, TEXT_PRIOR_IMAGE_COUNT)
    }
    prior_errors = embedding_store.add_images(prior_images)
    prior_digests = list(prior_images.keys() - prior_errors.keys())

    texts = [caption for example in examples for caption in example.captions]
    image_indices = np.repeat(np.arange(len(examples)), [len(example.captions) for example in examples])
    score_matrix = embedding_store.compute_score_matrix([example.digest for example in examples], texts)
    # Without the prior, generic captions would rank first for every image.
    normalized_matrix = score_matrix - embedding_store.compute_text_prior(prior_digests, texts)
    failed_names = [error.name for error in dataset.image_errors]
    scores = Scores([example.name for example in examples], [], failed_names, notes=notes)
    add_recall(scores, "images", compute_image_ranks(score_matrix.numpy(), image_indices), image_indices)
    caption_ranks = compute_caption_ranks(normalized_matrix.numpy(), image_indices)
    add_recall(scores, "captions", caption_ranks, np.arange(len(examples)))
    scorer_name = _get_scorer_name(embedding_store.scorer, model_directory)
    scores.signature = f"recall|images:{len(examples)}|captions:{len(texts)}|by:{scorer_name}"
    return scores


def _get_scorer_name(scorer: ImageTextScorer, model_directory: Path) -> str:
    """Return "likelihood", "siglip", or the name of the method that trained the model."""
    if isinstance(scorer, LikelihoodScorer):
        return "likelihood"
    if isinstance(scorer, Matcher):
        return "siglip"
    return read_config(model_directory).method


def _select_examples(
    dataset: Dataset, split: str | None, limit: int | None, model_directories: Sequence[Path]
) -> tuple[list[Example], list[str]]:
    """Reduce `dataset` to the examples to score. Return its training split, and notes on exclusions."""
    split = split and normalize_split_name(split)
    splits_per_model = [read_splits(directory) for directory in model_directories]
    selected = _select_split(dataset, split, splits_per_model[0])
    notes = []
    if split != "train":
        held_out = [
            example
            for example in selected
            if all(splits.get(example.digest) != "train" for splits in splits_per_model)
        ]
        if not held_out:
            raise CutlineError(
                f"{dataset.source}: the model was trained on all {len(selected):,} of the images to score. "
                "Use other data, or `split='train'` to score training images."
            )
        excluded_count = len(selected) - len(held_out)
        if excluded_count:
            notes.append(
                f"Excluded {excluded_count:,} of {len(selected):,} images that the model was trained on. "
                "`split='train'` scores training images."
            )
        selected = held_out
    train_examples = dataset.get_split("train")
    dataset.examples = _sample_by_digest(selected, limit) if limit else selected
    return train_examples, notes


def _sample_by_digest(examples: list[Example], count: int) -> list[Example]:
    return sorted(examples, key=lambda example: example.digest)[:count]


def _get_readable_examples(dataset: Dataset) -> list[Example]:
    report_skipped_images(dataset)
    if not dataset.examples:
        raise CutlineError(f"{dataset.source}: all the images to score failed.")
    return dataset.examples


def _select_split(dataset: Dataset, split: str | None, split_assignments: SplitAssignments) -> list[Example]:
    """Return the examples of `split`. If the dataset lacks it, the model's `split_assignments` apply."""
    examples = dataset.examples
    requested_split = split or "test"
    dataset_splits = {example.split for example in examples if example.split}
    recorded_digests = {digest for digest, name in split_assignments.items() if name == requested_split}
    # It counts as the model's own dataset only if it has most of the images recorded for this split.
    shared_count = len(recorded_digests & {example.digest for example in examples})
    is_same_dataset = 2 * shared_count > len(recorded_digests)
    use_recorded_splits = is_same_dataset or (requested_split == "train" and shared_count > 0)
    if use_recorded_splits and requested_split not in dataset_splits:
        for example in examples:
            example.split = split_assignments.get(example.digest, example.split)
    elif split in ("train", "val", "test") and not (dataset_splits or split_assignments):
        create_missing_splits(dataset, Recipe().holdout_fraction, Recipe().split_seed, split_assignments)

    available_splits = sorted({example.split for example in examples if example.split})
    if requested_split == "all" or not (split or available_splits):
        log.info("Scoring all %s images of %s.", f"{len(examples):,}", dataset.source)
        return examples
    selected = dataset.get_split(requested_split)
    if not selected:
        choices = " or ".join([*available_splits, "all"])
        raise CutlineError(f"{dataset.source} has no {requested_split} split. Set `split` to {choices}.")
    log.info(
        "Scoring the %s split: %s of %s images.", requested_split, f"{len(selected):,}", f"{len(examples):,}"
    )
    return selected
