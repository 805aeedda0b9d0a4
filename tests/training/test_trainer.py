import errno
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from isolation import SAVE_FIGURE
from PIL import Image
from synthetic_data import save_scenes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cutline
from cutline import CutlineError
from cutline.jobs.output_directory import acquire_output_directory
from cutline.jobs.run_config import resolve_run_config
from cutline.methods.recurrent import show_tell
from cutline.storage.checkpoint import EvaluationRecord, read_checkpoint
from cutline.storage.model_directory import read_splits, read_vocabulary, read_weights
from cutline.training import cross_entropy, schedule, trainer
from cutline.training.config import Recipe
from cutline.training.muon import orthogonalize_matrix
from cutline.training.optimizer import MuonAdamW
from cutline.training.stages import AlternatingStage, FitStage, OptimizationStage, Phase
from cutline.training.validation import Validator


def has_same_weights(first_directory, second_directory):
    first = read_weights(first_directory)
    second = read_weights(second_directory)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_scalars(model_directory, tag):
    """Return the (step, value) pairs of a TensorBoard scalar."""
    events = EventAccumulator(str(model_directory / "logs")).Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def set_loss_hook(monkeypatch):
    """Return a function that makes the nth optimizer step from now use `hook(loss)` as its loss."""
    original_step = MuonAdamW.backward_and_step

    def set_hook(step_number, hook):
        step_numbers = itertools.count(1)

        def run_step(self, loss, learning_rate):
            if next(step_numbers) == step_number:
                loss = hook(loss)
            return original_step(self, loss, learning_rate)

        monkeypatch.setattr(MuonAdamW, "backward_and_step", run_step)

    return set_hook


def raise_interrupt(loss):
    raise KeyboardInterrupt


@pytest.fixture
def train_arguments(scenes, encoder):
    flags = (
        "--method up-down --width 16 --attention-width 8 --batch-size 8 --validation-images 5 --device cpu"
    )
    return ["train", str(scenes), "--encoder", str(encoder), *flags.split()]


def test_resume_after_sigkill_reproduces_weights(train_arguments, command, tmp_path):
    """It uses the default precision. A checkpoint at every step makes a kill during a write likely."""
    program = (
        "import cutline.cli, cutline.runtime.device as device, cutline.training.trainer as trainer\n"
        "device.find_spec = lambda name: None\n"  # As `isolated_environment` does in this process.
        "trainer.CHECKPOINT_INTERVAL_SECONDS = 0\n"
        "cutline.cli.main()"
    )
    arguments = [*train_arguments, "--steps", "60", "--out"]
    expected_directory = tmp_path / "uninterrupted"
    killed_directory = tmp_path / "killed"

    assert command(*arguments, expected_directory).exit_code == 0
    for step in (1, 25):
        process = subprocess.Popen(
            [sys.executable, "-c", program, *arguments, killed_directory],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        while read_checkpoint(killed_directory)[0].step < step and process.poll() is None:
            time.sleep(0.02)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert "Resuming from step" in command(*arguments, killed_directory).stderr
    assert has_same_weights(killed_directory, expected_directory)
    assert read_scalars(killed_directory, "loss") == read_scalars(expected_directory, "loss")
    assert sorted(os.listdir(killed_directory)) == sorted(os.listdir(expected_directory))  # noqa: PTH208


def test_distributed_training_matches_a_single_process(train_arguments, command, tmp_path):
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        port = free_socket.getsockname()[1]
    arguments = [*train_arguments, "--steps", "30", "--learning-rate", "0.02", "--precision", "fp32"]
    arguments += [f"--{prefix}dropout=0" for prefix in ("", "word-", "feature-", "region-")]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    result = subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "cutline", *arguments, "--out", tmp_path / "distributed"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Saved the model") == 1
    assert command(*arguments, "--out", tmp_path / "single").exit_code == 0

    expected = dict(read_scalars(tmp_path / "single", "perplexity"))
    assert dict(read_scalars(tmp_path / "distributed", "perplexity")) == pytest.approx(expected, rel=1e-3)
    assert expected[30] < 0.9 * expected[3]
    # Rank 0 logs the loss of its half of each batch.
    full_batch_losses = dict(read_scalars(tmp_path / "single", "loss"))
    assert dict(read_scalars(tmp_path / "distributed", "loss")) != pytest.approx(full_batch_losses, rel=1e-3)


def test_checkpoint_keeps_the_step_count_of_a_time_budget(train, set_loss_hook, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(schedule, "fit_schedule_to_budget", lambda *_: (30, 10))
    settings = {"steps": 10**6, "minutes": 0.01}
    set_loss_hook(20, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "timed", **settings)
    monkeypatch.setattr(schedule, "fit_schedule_to_budget", None)
    assert has_same_weights(train(tmp_path / "timed", **settings), train(tmp_path / "counted", steps=30))


def test_time_budget_is_used_and_not_exceeded(train, tmp_path, monkeypatch):
    """On a fake clock, a step takes one second and a validation five."""
    elapsed_seconds = 0

    def add_duration(function, seconds):
        def call_function(*arguments):
            nonlocal elapsed_seconds
            elapsed_seconds += seconds
            return function(*arguments)

        return call_function

    monkeypatch.setattr(trainer.Trainer, "_get_elapsed_seconds", lambda self: elapsed_seconds)
    monkeypatch.setattr(MuonAdamW, "backward_and_step", add_duration(MuonAdamW.backward_and_step, 1))
    monkeypatch.setattr(Validator, "evaluate_model", add_duration(Validator.evaluate_model, 5))
    train(tmp_path, steps=10**6, minutes=2)
    assert 100 < elapsed_seconds <= 120


def test_lr_scale_warms_up_and_decays_to_nearly_zero():
    scales = [schedule.compute_lr_scale(step, 100) for step in range(100)]
    assert scales[0] < 0.2 and max(scales) == 1 and 0 < scales[-1] < 0.02
    assert schedule.compute_lr_scale(0, 1) == 1


def test_early_stopping_keeps_the_best_weights(train, tmp_path, monkeypatch):
    scores = iter([1, 2, 3, 9, 4, 5, 6, 7, 8, 99])
    biases = []

    def run_validation(self):
        biases.append(self._model.lm_head.bias.detach().clone())
        return {"CIDEr": next(scores)}, []

    monkeypatch.setattr(Validator, "evaluate_model", run_validation)
    train(tmp_path, steps=20, patience=2)
    assert len(biases) == 6
    assert torch.equal(read_weights(tmp_path)["lm_head.bias"], biases[3])


def test_nan_loss_stops_training_and_keeps_finite_weights(
    train, load, set_loss_hook, held_out_examples, tmp_path
):
    set_loss_hook(7, lambda loss: loss + torch.nan)
    with pytest.raises(
        CutlineError, match=r"at step 7: the loss .* not finite\. The last saved model is kept"
    ):
        train(tmp_path, steps=20)
    assert all(tensor.isfinite().all() for tensor in read_weights(tmp_path).values())
    assert load(tmp_path).caption(held_out_examples[0].image).text


def test_resume_after_full_disk_reproduces_weights(
    train_arguments, command, set_loss_hook, tmp_path, monkeypatch
):
    arguments = [*train_arguments, "--steps", "20", "--out"]
    files_before_error = {}

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(loss):
        files_before_error.update(read_files(tmp_path))
        patch.setattr(os, "fsync", raise_disk_full)
        return loss

    with monkeypatch.context() as patch:
        set_loss_hook(7, fill_disk)
        result = command(*arguments, tmp_path / "model")
    assert result.exit_code == 2
    assert "No space left on device" in result.stderr and "model.safetensors" in result.stderr
    expected_files = {path: data for path, data in files_before_error.items() if path.suffix != ".lock"}
    assert read_files(tmp_path) == expected_files
    assert command(*arguments, tmp_path / "model").exit_code == 0
    assert command(*arguments, tmp_path / "uninterrupted").exit_code == 0
    assert has_same_weights(tmp_path / "model", tmp_path / "uninterrupted")


def test_train_never_overwrites_an_output_directory(train, few_scenes, pretrained, tmp_path):
    train_briefly = partial(train, data=few_scenes, steps=2)
    model = train_briefly(tmp_path / "model")
    (tmp_path / "file").write_text("mine")
    edited_data = shutil.copytree(few_scenes, tmp_path / "edited")
    (edited_data / "0003.txt").write_text("Something else.")
    model_without_weights = shutil.copytree(
        model, tmp_path / "no-weights", ignore=shutil.ignore_patterns("model.*")
    )
    foreign_model = shutil.copytree(pretrained, tmp_path / "foreign")
    expected_files = read_files(tmp_path)
    for output_directory, overrides, message in [
        (tmp_path / "file", {}, "not a writable directory"),
        (edited_data, {}, "holds other files"),
        (foreign_model, {}, "holds other files"),
        (model, {"seed": 1}, "trained with seed 0, not 1"),
        (model, {"method": "up-down"}, "trained with method show-tell, not up-down"),
        (model, {"data": edited_data}, "other images, captions"),
        (model, {"start": model}, "initial weights"),
        (tmp_path / "file/below", {}, "not a writable directory"),
        (model_without_weights, {"seed": 1}, "another model"),
    ]:
        with pytest.raises(CutlineError, match=message):
            train_briefly(output_directory, **overrides)
    with (
        acquire_output_directory(tmp_path / "locked", resolve_run_config(None, pretrained, None, {})),
        pytest.raises(CutlineError, match="another run"),
    ):
        train_briefly(tmp_path / "locked")
    train_briefly(model)
    assert read_files(tmp_path) == expected_files


def test_warm_start_keeps_weights_and_extends_the_vocabulary(train, load, held_out_examples, tmp_path):
    start = train.once("show-tell")
    data = save_scenes(tmp_path / "data", range(300, 340), lambda caption: caption.replace("mat", "rug"))
    frozen = train(tmp_path / "frozen", data=data, start=start, steps=3, learning_rate=1e-12)
    assert read_vocabulary(frozen).tokens == (*read_vocabulary(start).tokens, " rug")
    frozen_weights = read_weights(frozen)
    for name, tensor in read_weights(start).items():
        torch.testing.assert_close(frozen_weights[name][: len(tensor)], tensor)

    tuned = train(tmp_path / "tuned", data=data, start=start, steps=120, learning_rate=0.02)
    captions = load(tuned).caption_many([scene.image for scene in held_out_examples])
    correct_count = sum(
        caption.text == scene.caption.replace("mat", "rug")
        for caption, scene in zip(captions, held_out_examples, strict=True)
    )
    assert correct_count >= 0.8 * len(held_out_examples)


@pytest.mark.parametrize("patience", [None, 0, 9])
def test_warm_start_restores_initial_weights_after_a_regression(train, tmp_path, caplog, patience):
    start = train.once("show-tell")
    assert has_same_weights(train(tmp_path, start=start, steps=4, learning_rate=5, patience=patience), start)
    assert "did not improve" in caplog.text


def test_zero_patience_tolerates_a_small_regression():
    initial = EvaluationRecord(0, 0, 0, {"CIDEr": 0.8, "perplexity": 10})
    regressed = EvaluationRecord(0, 9, 0, {"CIDEr": 0.7, "perplexity": 30})
    for patience, expected in ((0, regressed), (None, initial)):
        validator = Validator(None, [], None, Recipe(patience=patience), None)
        assert validator.select_best_record([initial, regressed]) is expected


@pytest.mark.parametrize("overrides", [{}, {"hold_out": 0}, {"scheduled_sampling": 0.9, "steps": 100}])
def test_diverged_weights_are_never_saved(train, few_scenes, tmp_path, overrides):
    with pytest.raises(CutlineError, match="training diverged"):
        train(tmp_path, data=few_scenes, **{"steps": 10, "learning_rate": 1e30, **overrides})
    assert not (tmp_path / "model.safetensors").exists()
    train(tmp_path, data=few_scenes, steps=1)


def test_divergence_error_counts_steps_of_all_stages(train, few_scenes, set_loss_hook, tmp_path, monkeypatch):
    def build_stages(model, data):
        return 2 * cross_entropy.build_cross_entropy_stages(model, data)

    monkeypatch.setattr(show_tell, "METHOD", replace(show_tell.METHOD, build_stages=build_stages))
    set_loss_hook(3, lambda loss: loss * torch.inf)
    with pytest.raises(CutlineError, match="at step 3: the loss or its gradient is not finite"):
        train(tmp_path, data=few_scenes, steps=2)


def test_divergence_error_names_large_weights(train, few_scenes, tmp_path):
    with pytest.raises(CutlineError, match=r"at step 1: a weight is NaN or has a magnitude of 1e\+06"):
        train(tmp_path, data=few_scenes, steps=1, learning_rate=1e7)


def test_divergence_error_names_nan_validation_score(train, few_scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(Validator, "evaluate_model", lambda self: ({"perplexity": torch.nan}, []))
    with pytest.raises(CutlineError, match="at step 1: the validation perplexity is NaN"):
        train(tmp_path, data=few_scenes, steps=1)


def test_resume_accepts_moved_inputs(train, scenes, set_loss_hook, tmp_path):
    start = train.once("show-tell")
    set_loss_hook(3, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "model", start=start, steps=4)
    moved_start = shutil.copytree(start, tmp_path / "start", copy_function=shutil.copy)
    moved_data = shutil.copytree(scenes, tmp_path / "data", copy_function=shutil.copy)
    assert (train(tmp_path / "model", data=moved_data, start=moved_start, steps=4) / "README.md").exists()


def test_warm_start_keeps_the_splits_of_the_initial_model(train, scenes, tmp_path):
    """The second run lacks the lists that defined the splits, and so has more images."""
    split_directory = tmp_path / "lists"
    split_directory.mkdir()
    for split, seeds in {"train": range(40), "val": range(40, 50), "test": range(50, 60)}.items():
        (split_directory / f"{split}.txt").write_text("\n".join(f"{seed:04}.png" for seed in seeds))
    first = train(tmp_path / "first", splits=split_directory, steps=1)
    second = train(tmp_path / "second", "scst", start=first, steps=1)
    assert read_splits(first).items() <= read_splits(second).items()
    assert Counter(read_splits(second).values()) == {"train": 152, "val": 24, "test": 24}
    expected_images = [str(scenes / f"{seed:04}.png") for seed in range(50, 60)]
    assert cutline.evaluate(first, scenes).images == expected_images


def test_orthogonalize_matrix_brings_singular_values_close_to_1():
    torch.manual_seed(0)
    matrix = torch.randn(90, 20) * torch.logspace(0, -1.5, 20)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrix(matrix) - left @ right, ord=2) < 0.35


def test_all_stage_types_run_in_order_and_resume(train, few_scenes, set_loss_hook, tmp_path, monkeypatch):
    events = []  # Before each step: the phase's name, and checksums of the two modules that alternate.

    def build_stages(model, data):
        def build_phase(name, parameters):
            def compute_loss(batch):
                events.append((name, model.lm_head.weight.sum().item(), model.lstm.gates.weight.sum().item()))
                return cross_entropy.compute_likelihood_loss(model, data, batch)

            return OptimizationStage(name, compute_loss, list(parameters), data)

        head_phase = build_phase("head", model.lm_head.parameters())
        lstm_phase = build_phase("lstm", model.lstm.parameters())
        return [
            FitStage("fit", lambda: model.image_projection.bias.fill_(0.25)),
            build_phase("embedding", [model.token_embedding]),
            AlternatingStage("alternating", [Phase(head_phase, 2), Phase(lstm_phase, 1)]),
        ]

    monkeypatch.setattr(show_tell, "METHOD", replace(show_tell.METHOD, build_stages=build_stages))
    train_stages = partial(train, data=few_scenes, steps=6)
    uninterrupted = train_stages(tmp_path / "uninterrupted")
    assert [event[0] for event in events] == ["embedding"] * 6 + ["head", "head", "lstm"] * 2
    for (name, *old_checksums), (_, *new_checksums) in itertools.pairwise(events):
        has_changed = [old != new for old, new in zip(old_checksums, new_checksums, strict=True)]
        assert has_changed == [name == "head", name == "lstm"]
    assert (read_weights(uninterrupted)["image_projection.bias"] == 0.25).all()

    for step_number in (7, 4):
        set_loss_hook(step_number, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_stages(tmp_path / "interrupted")
    assert has_same_weights(train_stages(tmp_path / "interrupted"), uninterrupted)


def test_scheduled_sampling_probability_grows_linearly(train, few_scenes, tmp_path, monkeypatch):
    probabilities = []
    run_teacher_forcing = cross_entropy.run_teacher_forcing

    def record_probability(*arguments):
        probabilities.append(arguments[-1])
        return run_teacher_forcing(*arguments)

    monkeypatch.setattr(cross_entropy, "run_teacher_forcing", record_probability)
    train(tmp_path, data=few_scenes, steps=4, scheduled_sampling=0.4)
    assert probabilities == pytest.approx([0, 0.1, 0.2, 0.3])


def test_train_plots_learning_curve(train, few_scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", SAVE_FIGURE)
    model_directory = train(tmp_path, data=few_scenes, steps=4)
    assert len(Image.open(model_directory / "curve.png").getcolors(1 << 20)) > 10


def test_train_writes_logs_and_model_card(train):
    model_directory = train.once("show-tell")
    steps, losses = zip(*read_scalars(model_directory, "loss"), strict=True)
    assert steps == tuple(range(25, 251, 25)) and losses[-1] < losses[0]
    card = (model_directory / "README.md").read_text()
    assert "160 train" in card and str(model_directory.parent) not in card


def test_train_and_load_preserve_the_rng_state(train, load, few_scenes, tmp_path):
    torch.manual_seed(5)
    load(train(tmp_path, data=few_scenes, steps=1))
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", lambda old: old[:999], "model.safetensors: damaged"),
        ("vocabulary.json", None, "vocabulary.json missing"),
        (
            "vocabulary.json",
            lambda old: b'{"tokens": ["", "?"], "end_punctuation": ".", "max_caption_words": 6}',
            "tensor shapes do not match",
        ),
        ("config.json", lambda old: old[:99], "config.json"),
        ("config.json", lambda old: old.replace(b'"format": 2', b'"format": 3'), "Upgrade Cutline"),
        ("config.json", lambda old: old.replace(b'"width": 32', b'"width": -1'), "config.json: width"),
        (
            "config.json",
            lambda old: old.replace(b'"architecture": "show', b'"architecture": "os.'),
            "no method",
        ),
    ],
)
def test_load_names_the_damaged_file(train, load, tmp_path, name, edit, message):
    file = shutil.copytree(train.once("show-tell"), tmp_path / "model") / name
    if edit:
        file.write_bytes(edit(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(CutlineError, match=message):
        load(file.parent)
