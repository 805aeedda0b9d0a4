"""`cutline.train` applies or refuses each setting, and reports a schedule that `minutes` has shortened."""

import json

import pytest

from cutline import CutlineError
from cutline.jobs.unused_settings import UNUSED_SETTINGS
from cutline.methods import find_method
from cutline.storage.model_directory import read_config
from cutline.training import trainer
from cutline.training.optimizer import MuonAdamW


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("ngram", {"epochs": 3}, "`epochs=3.0` has no effect on the method ngram"),
        ("retrieval", {"learning_rate": 0.1}, "`learning_rate=0.1` has no effect"),
        ("scst", {"label_smoothing": 0.2}, "`label_smoothing=0.2` has no effect on the method scst"),
        ("scst", {"dropout": 0.4}, "`dropout=0.4` has no effect"),
        ("paragraph", {"scheduled_sampling": 0.5}, "`scheduled_sampling=0.5` has no effect"),
        ("dense", {"patience": 2}, "`patience=2` has no effect"),
        ("show-tell", {"steps": 2, "epochs": 3}, "`epochs=3.0` has no effect with `steps=2`"),
        (
            "attributes",
            {"steps": 2, "detector_epochs": 3},
            "`detector_epochs=3.0` has no effect with `steps=2`",
        ),
        ("show-tell", {"hold_out": 0, "metric": "bleu"}, "`metric='bleu'` has no effect with `hold_out=0`"),
        ("voice", {"splits": "."}, "omit `images` and `splits`"),
    ],
)
def test_train_refuses_a_setting_without_effect(method, settings, message, train, few_scenes, tmp_path):
    with pytest.raises(CutlineError, match=message):
        train(tmp_path / "runs/model", method, few_scenes, **settings)
    assert not (tmp_path / "runs").exists()


def test_train_refuses_hold_out_for_data_with_a_validation_split(train, few_scenes, tmp_path):
    splits = tmp_path / "val.txt"
    splits.write_text("0001.png\n0002.png")
    with pytest.raises(CutlineError, match="has its own validation split"):
        train(tmp_path / "model", data=few_scenes, splits=splits, hold_out=0.3)


def test_train_accepts_an_unused_setting_of_a_stored_run(train, few_scenes, tmp_path):
    config_path = train(tmp_path, "ngram", few_scenes) / "config.json"
    config = json.loads(config_path.read_text())
    config["recipe"]["batch_size"] = 7
    config_path.write_text(json.dumps(config))
    assert read_config(train(tmp_path, "ngram", few_scenes, batch_size=7)).recipe["batch_size"] == 7


def test_methods_lists_no_unused_setting(command):
    assert "--epochs" not in command("methods", "ngram").stdout
    for name, unused in UNUSED_SETTINGS.items():
        method = find_method(name)
        model_config = (method.model_class or find_method("show-tell").model_class).config_class()
        assert set(unused) <= {*method.recipe.to_dict(), *model_config.to_dict()}


@pytest.fixture
def read_arguments(command, tmp_path, monkeypatch):
    """Return a function that maps a TOML file and flags to the keywords that `cutline.train` receives."""
    calls = []
    monkeypatch.setattr("cutline.jobs.train.train", lambda data, **arguments: calls.append(arguments))

    def read_arguments(content, *flags):
        config = tmp_path / "run.toml"
        config.write_bytes(content)
        result = command("train", "data", "--config", config, *flags)
        assert result.exit_code == 0, result.stderr
        return calls[-1]

    return read_arguments


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config_is_read_in_windows_encodings(encoding, read_arguments, tmp_path):
    arguments = read_arguments('out = "modèle"\r\nlearning-rate = 0.5\r\n'.encode(encoding))
    assert (arguments["out"], arguments["learning_rate"]) == (tmp_path / "modèle", 0.5)


def test_steps_flag_replaces_the_epochs_of_the_config(read_arguments):
    arguments = read_arguments(b'out = "m"\nepochs = 3\nreward-epochs = 0', "--steps", 5)
    assert "epochs" not in arguments and (arguments["steps"], arguments["reward_epochs"]) == ("5", 0)


def test_reward_file_is_resolved_against_the_config_directory(read_arguments, tmp_path):
    (tmp_path / "rewards.py").touch()
    arguments = read_arguments(b'out = "m"\nreward = "cider=1, rewards.py:brief=2"')
    assert arguments["reward"] == f"cider=1, {tmp_path / 'rewards.py'}:brief=2"


def test_config_with_two_spellings_of_a_key_is_refused(command, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text("learning-rate = 0.1\nlearning_rate = 0.2")
    assert "sets learning_rate a second time" in command("train", "data", "--config", config).stderr


def test_shortened_schedule_is_reported_first_and_in_the_card(
    train, few_scenes, tmp_path, monkeypatch, caplog
):
    """The run is interrupted in its second stage, so the checkpoint has to carry the first one's counts."""
    monkeypatch.setattr(trainer.Trainer, "_compute_schedule", lambda *_: (2, 1))
    step = MuonAdamW.backward_and_step
    logs = []

    def record_log(*arguments):
        logs.append(caplog.text)
        if len(logs) == 3:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(MuonAdamW, "backward_and_step", record_log)
    settings = {"steps": 300, "minutes": 2}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, "attributes", few_scenes, **settings)
    assert "`minutes=2` shortens training to 2 of 300 steps (word detector)" in logs[0]
    card = (train(tmp_path, "attributes", few_scenes, **settings) / "README.md").read_text()
    assert (
        "2 of 300 steps (word detector), 2 of 300 steps (likelihood). The model may be undertrained" in card
    )


def test_sufficient_minutes_give_no_warning(train, few_scenes, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trainer, "_MAX_CALIBRATION_SECONDS", 0)
    card = (train(tmp_path, data=few_scenes, steps=2, minutes=600) / "README.md").read_text()
    assert "undertrained" not in card + caplog.text
