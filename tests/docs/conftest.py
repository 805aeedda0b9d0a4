import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from docs.example_files import create_example_files
from docs.tiny_hub import save_tiny_hub
from huggingface_hub import constants

import cutline
from cutline.jobs import train as training
from cutline.models.pretrained import modeling, smolvlm, soft_prompt
from cutline.runtime import device
from cutline.storage.hub import resolve_model_directory
from cutline.storage.model_directory import read_config
from cutline.training.monitor import TrainingMonitor
from cutline.utils.filesystem import get_cache_directory

SHORT = {"steps": 1, "minutes": None, "batch_size": 4, "rounds": 1, "rollouts": 1, "samples": 2}
SMALL = {"width": 16, "attention_width": 8, "factors": 8, "layers": 1}


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with every file that the examples name, with tiny models and one-step training."""
    threads = torch.get_num_threads()
    with (
        pytest.MonkeyPatch.context() as patch,
        chdir(directory := tmp_path_factory.mktemp("example_directory")),
    ):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        patch_tiny_models(patch, tmp_path_factory.mktemp("cache"))
        patch_short_training(patch)
        create_example_files()
        patch_bundled_weights(patch, tmp_path_factory.mktemp("voices"))
        yield directory
    torch.set_num_threads(threads)


def patch_tiny_models(patch, cache):
    (cache / "meteor").symlink_to(get_cache_directory("meteor"))  # It takes long to build.
    patch.setenv("CUTLINE_CACHE", str(cache))
    patch.setattr(constants, "HF_HUB_CACHE", str(save_tiny_hub(cache / "hub")))
    patch.setattr(constants, "HF_HUB_OFFLINE", True)
    patch.setattr(device, "find_spec", lambda name: None)  # They run sooner than they compile.
    patch.setattr(device, "has_cpu_feature", lambda instructions: False)


def patch_short_training(patch):
    resolve_run_config = training.resolve_run_config
    train = training.train

    def resolve_short_config(*arguments):
        """The example's own settings are checked first."""
        run_config = resolve_run_config(*arguments)
        model_config = (
            run_config.model_config
            if run_config.is_warm_start
            else run_config.model_config.apply_overrides(SMALL)
        )
        epochs = {
            name: 0.1
            for name, value in run_config.recipe.to_dict().items()
            if name.endswith("_epochs") and value
        }
        return replace(
            run_config, recipe=run_config.recipe.apply_overrides(SHORT | epochs), model_config=model_config
        )

    def train_into_empty_directory(data, out, **settings):
        """Several examples use the same output directory."""
        if Path.cwd() in Path(out).resolve().parents:
            shutil.rmtree(out, ignore_errors=True)
        return train(data, out, **settings)

    patch.setattr(training, "resolve_run_config", resolve_short_config)
    patch.setattr(training, "train", train_into_empty_directory)
    patch.setattr(TrainingMonitor, "_plot_learning_curve", lambda self, history: None)


def patch_bundled_weights(patch, directory):
    styles = dict.fromkeys(
        read_config(smolvlm.BUNDLED_STYLE_ADAPTERS_DIRECTORY).model_config["styles"], "jokes.txt"
    )
    cutline.train(None, directory, method="voice", style=styles)
    patch.setattr(smolvlm, "BUNDLED_STYLE_ADAPTERS_DIRECTORY", directory)
    patch.setattr(modeling, "BUNDLED_STYLE_ADAPTERS_DIRECTORY", directory)
    patch.setattr(soft_prompt, "SOFT_PROMPT_PATH", directory / "question")
    soft_prompt.save_soft_prompt(
        soft_prompt.SOFT_PROMPT_PATH, torch.randn(2, 64), resolve_model_directory(smolvlm.DEFAULT_MODEL)
    )
