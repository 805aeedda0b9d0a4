"""`cutline.train`: read the data, build a model, run its training stages, and write a model directory."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cutline.data.dataset import Dataset, Example, StrPath, StyleCorpus
from cutline.data.readers import CaptionSet, CaptionSource
from cutline.data.splits import SplitAssignments, create_missing_splits, merge_split_assignments
from cutline.data.text_corpus import StyleFiles, create_style_corpus
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.jobs.features import cache_features
from cutline.jobs.inputs import InputPaths, TrainingInputs, read_inputs
from cutline.jobs.output_directory import (
    acquire_output_directory,
    check_same_inputs,
    compute_input_digests,
    compute_reward_digests,
    finalize_output_directory,
    initialize_output_directory,
    read_previous_config,
)
from cutline.jobs.report import describe_dataset, format_model_card, report_skipped_images
from cutline.jobs.run_config import RunConfig, resolve_run_config
from cutline.jobs.unused_settings import check_unused_settings
from cutline.methods import find_method
from cutline.pipelines.model_loading import ModelName, get_model_class, load_image_text_scorer
from cutline.retrieval.embedding_store import EmbeddingStore
from cutline.runtime.device import DeviceConfig, check_precision_support, select_device_config
from cutline.storage.hub import resolve_model_directory
from cutline.storage.model_directory import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    SavedModelConfig,
    read_config,
    read_splits,
    read_vocabulary,
    read_weights,
    write_json,
)
from cutline.text.vocabulary import Vocabulary
from cutline.training.composite_reward import serialize_reward
from cutline.training.dataloader import AuxiliaryInputs, TrainingData, UserRewardFunction
from cutline.training.distributed import DistributedContext
from cutline.training.reward_fingerprint import preserve_fingerprints
from cutline.training.stages import FitStage, Stage
from cutline.training.trainable_model import TrainableModel
from cutline.training.trainer import Trainer
from cutline.training.validation import Validator

log = logging.getLogger(__name__)

_MAX_SOURCE_IMAGES = 10_000


def train(
    data: CaptionSource | None,
    out: StrPath,
    *,
    method: str | None = None,
    images: StrPath | None = None,
    splits: StrPath | None = None,
    encoder: ModelName | None = None,
    start: ModelName | None = None,
    style: StyleFiles | None = None,
    text: StrPath | None = None,
    source: CaptionSource | None = None,
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> Path:
    """Train a captioning model. Calling it again with the same arguments resumes an interrupted run.

    Args:
        data: The dataset: a directory, a caption file, or a mapping from image paths to captions.
            None for the method `voice`, which trains on text alone.
        out: The output directory. It must be new, empty, or the directory of this same run.
        method: A name that `cutline methods` lists. Defaults to the architecture of `start`, or to
            "transformer" without `start`.
        images: The directory of the images that a caption file names, if they are not near that file.
        splits: Another dataset, a table, or lists of file names that assign the images to splits.
        encoder: The hub name or directory of the frozen image encoder. Defaults to SigLIP.
        start: The model to fine-tune: a trained model's directory, "default", or another SmolVLM.
            This is `--from` on the command line.
        style: A mapping from each style's name to the file of its sentences or captions.
        text: A file of unpaired sentences or poems, for `show-adapt-tell` and `poem`.
        source: The dataset that `start` was trained on, for `show-adapt-tell`.
        device: The device to train on, as for `cutline.load`.
        precision: The numeric precision, as for `cutline.load`.
        **settings: Overrides of the settings that `cutline methods NAME` lists, such as `epochs` or
            `learning_rate`. None keeps the default. `reward` may also be a function, or a mapping from
            reward names and functions to weights.

    Returns:
        `out` as a `Path`, which `cutline.load` accepts.

    Raises:
        CutlineError: If an argument is invalid or would have no effect, `out` holds other files or
            another run, or training diverges.
    """
    output_directory = Path(out)
    distributed = DistributedContext(select_device_config(device, precision))
    overrides = {name: value for name, value in settings.items() if value is not None}
    reward_functions: dict[str, UserRewardFunction] = {}
    if "reward" in overrides:
        overrides["reward"], reward_functions = serialize_reward(overrides["reward"])
    if "matcher" in overrides:
        overrides["matcher"] = str(overrides["matcher"])
    run_config = resolve_run_config(method, encoder, start, overrides, list(style or {}))
    if precision == "int8":
        _check_int8_support(run_config, distributed.device_config)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))  # Restores the caller's RNG state afterwards.
        stack.enter_context(distributed.suppress_worker_logs())
        with distributed.synchronize_errors():
            if distributed.is_main_process:
                stack.enter_context(acquire_output_directory(output_directory, run_config))
        paths = InputPaths(data, images, splits, style or {}, text, source)
        inputs = read_inputs(paths, reward_functions, run_config)
        previous_config = distributed.broadcast_object(read_previous_config(output_directory))
        if not previous_config:  # A stored run must resume with the settings that it has.
            check_unused_settings(overrides, run_config, inputs.dataset)
        fingerprints = stack.enter_context(preserve_fingerprints(reward_functions))
        digests = compute_input_digests(inputs, run_config)
        # A reward's state may include its process's device, so every process uses the digests of rank 0.
        digests |= distributed.broadcast_object(compute_reward_digests(fingerprints, run_config))
        _run_training(inputs, output_directory, run_config, distributed, previous_config, digests)
    return output_directory


def _check_int8_support(run_config: RunConfig, device_config: DeviceConfig) -> None:
    """Raise unless the run encodes images in int8. Decoders always train in floating point."""
    if run_config.method.needs_images:
        device_config = _load_encoder(run_config, device_config).device_config
    else:
        device_config = device_config.to_float_precision()
    check_precision_support(f"the {run_config.architecture} architecture", "int8", device_config)


def _load_encoder(run_config: RunConfig, device_config: DeviceConfig) -> PretrainedImageEncoder:
    directory = resolve_model_directory(run_config.encoder.name, run_config.encoder.revision)
    model_class = get_model_class(run_config.architecture)
    return model_class.load_encoder(directory, device_config, run_config.model_config)


def _run_training(
    inputs: TrainingInputs,
    output_directory: Path,
    run_config: RunConfig,
    distributed: DistributedContext,
    previous_config: SavedModelConfig | None,
    digests: dict[str, str],
) -> None:
    if previous_config:
        check_same_inputs(output_directory, previous_config, digests)
        if previous_config.finished:
            read_weights(output_directory)  # Raises if the file is missing or damaged.
            (output_directory / CHECKPOINT_FILE).unlink(missing_ok=True)
            log.info("%s is already trained, on this data and with these settings.", output_directory)
            return

    initial_directory = run_config.initial_model_directory
    initial_splits = read_splits(initial_directory) if initial_directory else {}
    model, training_data, description = _build_model_and_data(inputs, run_config, initial_splits, distributed)
    log.info("%s", "\n".join(description))
    stages = _build_stages(run_config, model, training_data)
    validator = Validator(
        model,
        training_data.validation_examples,
        training_data.read_features,
        run_config.recipe,
        distributed,
        run_config.method.create_validation_metric(model, training_data),
    )
    config = previous_config or run_config.create_saved_config(
        model.encoder.preprocessing_description, digests
    )
    with distributed.synchronize_errors():
        if distributed.is_main_process and not previous_config:
            splits = merge_split_assignments(inputs.dataset, initial_splits)
            initialize_output_directory(output_directory, run_config, config, model.vocabulary, splits)
        elif distributed.is_main_process and config.input_digests != digests:
            # Record the digests that an earlier release did not.
            config.input_digests = digests
            write_json(output_directory / CONFIG_FILE, config)

    # A guidance model starts untrained, so its method sets `revert_if_not_improved` per stage instead.
    can_revert = run_config.is_warm_start and not run_config.method.guidance_model_class
    trainer = Trainer(
        model,
        stages,
        validator,
        run_config.recipe,
        output_directory,
        distributed,
        can_revert_to_initial_weights=can_revert,
    )
    best_record, seconds = trainer.run_stages()
    budget_warning = trainer.get_budget_warning()
    with distributed.synchronize_errors():
        if distributed.is_main_process:
            card = format_model_card(
                config, inputs.dataset.source, description, best_record, seconds, budget_warning
            )
            finalize_output_directory(output_directory, config, card)
    if budget_warning:
        log.warning(budget_warning)
    if can_revert and not best_record.step:
        log.warning("Training did not improve the validation scores, so the initial weights are kept.")
    step_suffix = f" of step {best_record.step}" if best_record.step else ""
    log.info("Saved the model%s in %s, after %.1f minutes.", step_suffix, output_directory, seconds / 60)


def _build_stages(
    run_config: RunConfig, model: TrainableModel, training_data: TrainingData[Any]
) -> list[Stage]:
    """Return the method's stages, after one that sets the model's data-dependent state if it needs that."""
    method = run_config.method
    stages = method.build_stages(model, training_data)
    if not run_config.is_warm_start:
        return [FitStage("initialize from data", lambda: model.initialize_from_data(training_data)), *stages]
    if method.has_fixed_architecture:
        return [FitStage("update from data", lambda: model.update_from_data(training_data)), *stages]
    return stages


def _build_model_and_data(
    inputs: TrainingInputs,
    run_config: RunConfig,
    split_assignments: SplitAssignments,
    distributed: DistributedContext,
) -> tuple[TrainableModel, TrainingData[Any], list[str]]:
    """Return the model, its training data, and lines that describe the data."""
    dataset = inputs.dataset
    encoder = _load_encoder(run_config, distributed.device_config)
    source_examples = _select_source_examples(inputs.source_dataset, encoder, split_assignments, distributed)
    read_features, created_splits = _prepare_dataset(
        dataset, encoder, run_config, split_assignments, distributed
    )
    styles = {
        name: _build_style_corpus(captions, dataset, run_config) for name, captions in inputs.styles.items()
    }
    unpaired_texts = []
    if inputs.unpaired_texts.images:
        # Sorted, so that the index of a text does not reveal which image it was written for.
        unpaired_texts = sorted(create_style_corpus(inputs.unpaired_texts, dataset).sentences)
    model = _build_model(run_config, dataset, styles, unpaired_texts, encoder)

    description = []
    if dataset.examples:
        description = describe_dataset(dataset, created_splits, model, run_config.recipe.max_tokens)
    for name, corpus in styles.items():
        description.append(
            f"Style {name}: {len(corpus.sentences):,} sentences from {Path(corpus.source).name}"
        )
    if unpaired_texts:
        file_name = Path(inputs.unpaired_texts.source).name
        description.append(
            f"Texts: {len(unpaired_texts):,} from {file_name}. Pairs that are made of them are model-labelled"
        )
    train_examples = dataset.get_split("train")
    validation_examples = dataset.get_split("val")

    @cache
    def load_embedding_store(scorer_name: str) -> EmbeddingStore:
        embedding_store = EmbeddingStore(*load_image_text_scorer(scorer_name, distributed.device_config))
        embedding_store.add_images(
            {example.digest: example.image for example in (*train_examples, *validation_examples)}
        )
        return embedding_store

    auxiliary_inputs = AuxiliaryInputs(
        load_embedding_store,
        run_config.is_warm_start,
        unpaired_texts,
        source_examples,
        inputs.reward_functions,
    )
    training_data = TrainingData(
        train_examples, read_features, model, run_config.recipe, validation_examples, styles, auxiliary_inputs
    )
    return model, training_data, description


def _select_source_examples(
    source_dataset: Dataset,
    encoder: PretrainedImageEncoder,
    split_assignments: SplitAssignments,
    distributed: DistributedContext,
) -> list[Example]:
    """Return up to `_MAX_SOURCE_IMAGES` examples, with their features cached.

    Examples that `source_dataset` or the initial model's `split_assignments` hold out are excluded.
    """
    if not source_dataset.examples:
        return []
    candidates = (
        example
        for example in source_dataset.get_split("train") or source_dataset.get_split(None)
        if split_assignments.get(example.digest, "train") == "train"
    )
    source_dataset.examples = sorted(candidates, key=lambda example: example.digest)[:_MAX_SOURCE_IMAGES]
    cache_features(source_dataset, encoder, distributed)
    report_skipped_images(source_dataset)
    if not source_dataset.examples:
        raise CutlineError(f"{source_dataset.source}: `source` has no readable training image.")
    return source_dataset.examples


def _prepare_dataset(
    dataset: Dataset,
    encoder: PretrainedImageEncoder,
    run_config: RunConfig,
    split_assignments: SplitAssignments,
    distributed: DistributedContext,
) -> tuple[Callable[[Sequence[Example]], Tensor], list[str]]:
    """Cache the features and create missing splits. Return the feature reader and those splits' names."""
    if not run_config.method.needs_images:
        return lambda examples: torch.zeros(len(examples), 0), []
    log.info("Read %s images from %s.", f"{len(dataset.examples):,}", dataset.source)
    read_features = cache_features(dataset, encoder, distributed)
    report_skipped_images(dataset)
    created_splits = create_missing_splits(
        dataset, run_config.recipe.holdout_fraction, run_config.recipe.split_seed, split_assignments
    )
    return read_features, created_splits


def _build_style_corpus(captions: CaptionSet, dataset: Dataset, run_config: RunConfig) -> StyleCorpus:
    corpus = create_style_corpus(captions, dataset)
    if run_config.method.style_data_type == "paired" and not corpus.paired_examples:
        raise CutlineError(
            f"{corpus.source}: {run_config.method_name} needs captions that name training images. "
            "For unpaired sentences, use stylenet or semstyle."
        )
    return corpus


def _build_model(
    run_config: RunConfig,
    dataset: Dataset,
    styles: dict[str, StyleCorpus],
    unpaired_texts: Sequence[str],
    encoder: PretrainedImageEncoder,
) -> TrainableModel:
    model_class = get_model_class(run_config.architecture)
    method = run_config.method
    initial_directory = run_config.initial_model_directory

    vocabulary = read_vocabulary(initial_directory) if initial_directory else None
    if vocabulary is None or unpaired_texts or method.has_fixed_architecture:
        captions = [caption for example in dataset.get_split("train") for caption in example.captions]
        corpora = [
            *model_class.get_vocabulary_corpora(captions, unpaired_texts),
            *(style.sentences for style in styles.values()),
        ]
        vocabulary = Vocabulary.from_captions(
            corpora[0], run_config.recipe.min_count, vocabulary, corpora[1:]
        )

    torch.manual_seed(run_config.recipe.seed)
    model = model_class(run_config.model_config, vocabulary, encoder)
    model.attach_guidance_model(method.guidance_model_class)
    if initial_directory:
        initial_method = find_method(read_config(initial_directory).method)
        model.load_initial_weights(initial_directory, initial_method.guidance_model_class)
    return model
