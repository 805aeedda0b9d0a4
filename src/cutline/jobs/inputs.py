"""Read the inputs of a training run, and validate them before any features are computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cutline.data.dataset import Dataset, StrPath, read_dataset
from cutline.data.readers import CaptionSet, CaptionSource
from cutline.data.text_corpus import StyleFiles, create_style_corpus, read_texts
from cutline.errors import CutlineError
from cutline.jobs.run_config import RunConfig
from cutline.storage.hub import resolve_model_directory
from cutline.training.dataloader import UserRewardFunction
from cutline.training.method import ProvidedInputs


@dataclass(frozen=True)
class TrainingInputs:
    dataset: Dataset
    styles: Mapping[str, CaptionSet]
    unpaired_texts: CaptionSet
    source_dataset: Dataset
    reward_functions: Mapping[str, UserRewardFunction]


@dataclass(frozen=True)
class InputPaths:
    data: CaptionSource | None
    images: StrPath | None
    splits: StrPath | None
    styles: StyleFiles
    text: StrPath | None
    source: CaptionSource | None


def read_inputs(
    paths: InputPaths, reward_functions: Mapping[str, UserRewardFunction], run_config: RunConfig
) -> TrainingInputs:
    _validate_paths(paths, run_config)
    method = run_config.method

    styles = {name: read_texts(Path(file)) for name, file in paths.styles.items()}
    corpora = list(styles.values())
    unpaired_texts = CaptionSet("", [])
    if paths.text:
        unpaired_texts = read_texts(Path(paths.text), "verse" in method.accepted_inputs)
        corpora.append(unpaired_texts)
    for corpus in corpora:
        create_style_corpus(corpus, Dataset(""))  # Raises if the file has no sentence.

    dataset = Dataset("text alone")
    if paths.data is not None:
        dataset = read_dataset(paths.data, paths.images, paths.splits, method.caption_requirement != "needed")
    if method.caption_requirement == "unused":
        for example in dataset.examples:
            example.captions = []
    source_dataset = Dataset("") if paths.source is None else read_dataset(paths.source)

    provided_inputs = ProvidedInputs(
        has_captions=any(example.captions for example in dataset.examples),
        has_initial_model=run_config.is_warm_start,
        has_text=bool(paths.text),
        has_source=bool(source_dataset.examples),
    )
    method.validate_inputs(run_config.recipe, provided_inputs)
    if run_config.custom_matcher is not None:
        resolve_model_directory(run_config.custom_matcher)  # Raises if the model does not exist.
    return TrainingInputs(dataset, styles, unpaired_texts, source_dataset, reward_functions)


def _validate_paths(paths: InputPaths, run_config: RunConfig) -> None:
    """Raise if the method requires a dataset and has none, or would ignore one of `paths`."""
    method = run_config.method
    name = run_config.method_name
    if paths.data is None and method.needs_images:
        content = "captioned images" if method.caption_requirement == "needed" else "images"
        raise CutlineError(f"{name} needs a dataset of {content} as the first argument.")
    if paths.data is not None and not method.needs_images:
        raise CutlineError(f"{name} trains only on the text of `style`, and takes no dataset.")
    if paths.data is None and (paths.images or paths.splits):
        raise CutlineError(f"{name} reads no images: omit `images` and `splits`.")
    if paths.text and not {"text", "verse"}.intersection(method.accepted_inputs):
        raise CutlineError(f"{name} takes no `text`. Only show-adapt-tell and poem do.")
    if paths.source is not None and "source" not in method.accepted_inputs:
        raise CutlineError(f"{name} takes no `source`. Only show-adapt-tell does.")
