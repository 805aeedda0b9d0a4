"""A run is resumed or returned only with the reward that it was trained with."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from types import ModuleType

import pytest

from cutline import CutlineError
from cutline.storage.model_directory import read_config
from cutline.training.optimizer import MuonAdamW
from cutline.training.reward_fingerprint import compute_fingerprint

# Each program defines `reward`, and depends on the number that replaces VALUE.
PROGRAMS = {
    "body": "def reward(captions, files): return [VALUE] * len(captions)",
    "lambda": "reward = lambda captions, files: [len(text) * VALUE for text in captions]",
    "closure": "def create(weight): return lambda captions, files: [weight]\nreward = create(VALUE)",
    "partial": "import functools\nreward = functools.partial(lambda c, f, weight: [weight], weight=VALUE)",
    "default": "def reward(captions, files, weight=VALUE): return [weight]",
    "keyword default": "def reward(captions, files, *, weight=VALUE): return [weight]",
    "global": "WORDS = {'cat', 'dog', 'man', 'w VALUE'}\ndef reward(c, f): return [t in WORDS for t in c]",
    "helper": "import functools\n@functools.cache\ndef rate(text): return VALUE or rate(text)\n"
    "def reward(captions, files): return [rate(text) for text in captions]",
    "decorated": "import torch\n@torch.no_grad()\ndef reward(captions, files): return [VALUE]",
    "object state": "import threading\nclass Reward:\n def __init__(self): self.weight = VALUE; "
    "self.lock = threading.Lock()\n def __call__(self, c, f): return [self.weight]\nreward = Reward()",
    "inherited method": "class Base:\n @staticmethod\n def rate(): return VALUE\n"
    "class Reward(Base):\n def __call__(self, c, f): return [self.rate()]\nreward = Reward()",
    "bound method": "class Reward:\n def rate(self, c, f): return [VALUE]\nreward = Reward().rate",
    "pattern": "import re\nPATTERN = re.compile('aVALUE')\ndef reward(c, f): return map(PATTERN.match, c)",
    "weights": "import torch\nfrom random import random\nlayer = torch.nn.Linear(2, 1, False).bfloat16()\n"
    "torch.nn.init.constant_(layer.weight, VALUE)\ndef reward(c, f): return layer(c) + random()",
}


def create_reward(program, value):
    variables = {"__name__": "__main__"}
    exec(program.replace("VALUE", str(value)), variables)
    return variables["reward"]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_fingerprint_changes_with_the_reward_only(program):
    fingerprint = compute_fingerprint(create_reward(program, 2))
    assert compute_fingerprint(create_reward(f"# A comment.\nunrelated = 1\n{program}", 2)) == fingerprint
    assert compute_fingerprint(create_reward(program, 3)) != fingerprint


def test_fingerprint_covers_functions_of_an_imported_user_module(tmp_path):
    def compute_with_helper(value):
        helpers = ModuleType("helpers")
        helpers.__file__ = str(tmp_path / "helpers.py")
        helpers.rate = create_reward(PROGRAMS["body"], value)
        return compute_fingerprint(lambda captions, files: helpers.rate(captions, files))

    assert compute_with_helper(2) == compute_with_helper(2) != compute_with_helper(3)


def test_fingerprint_is_equal_in_a_new_process():
    script = (
        "import json, sys\nfrom cutline.training.reward_fingerprint import compute_fingerprint\n"
        "for program in json.load(sys.stdin):\n"
        " exec(program.replace('VALUE', '2'), variables := {'__name__': '__main__'})\n"
        " print(compute_fingerprint(variables['reward']))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=json.dumps(list(PROGRAMS.values())),
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "random"},
    )
    assert output.split() == [compute_fingerprint(create_reward(program, 2)) for program in PROGRAMS.values()]


def test_reward_version_replaces_the_fingerprint():
    rewards = [create_reward(PROGRAMS["body"], value) for value in (2, 3, 3)]
    for reward, version in zip(rewards, "aab", strict=True):
        reward.reward_version = version
    first, second, third = map(compute_fingerprint, rewards)
    assert first == second != third


@pytest.fixture
def train_scst(train, few_scenes, tmp_path):
    train.once("show-tell")
    return partial(train, tmp_path / "model", "scst", few_scenes, steps=2)


def interrupt_training(train_scst, monkeypatch, reward):
    """Stop the run at its second step, after its first checkpoint."""
    original_step = MuonAdamW.backward_and_step
    step_numbers = itertools.count(1)

    def interrupt_second_step(*arguments):
        if next(step_numbers) > 1:
            raise KeyboardInterrupt
        return original_step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MuonAdamW, "backward_and_step", interrupt_second_step)
        train_scst(reward=reward)


def test_train_refuses_a_changed_reward_file(train_scst, tmp_path, caplog):
    file = tmp_path / "rewards.py"
    file.write_text(PROGRAMS["body"].replace("VALUE", "2"))
    train_scst(reward=f"{file}:reward")
    with caplog.at_level("INFO", "cutline"):
        train_scst(reward=f"{file}:reward")
    assert "is already trained" in caplog.text
    file.write_text(PROGRAMS["body"].replace("VALUE", "3"))
    with pytest.raises(CutlineError, match="trained with other reward code or data"):
        train_scst(reward=f"{file}:reward")


def test_train_resumes_a_reward_with_a_mutable_cache(train_scst, monkeypatch):
    program = "cache = {}\nreward = lambda texts, _: [cache.setdefault(text, VALUE) for text in texts]"
    reward = create_reward(program, 2)
    interrupt_training(train_scst, monkeypatch, reward)
    with pytest.raises(CutlineError, match="other reward code or data"):
        train_scst(reward=create_reward(program, 3))
    assert read_config(train_scst(reward=reward)).finished
    assert read_config(train_scst(reward=create_reward(program, 2))).finished


def test_train_resumes_a_run_stored_without_a_fingerprint(train_scst, monkeypatch, tmp_path, caplog):
    reward = create_reward(PROGRAMS["body"], 2)
    interrupt_training(train_scst, monkeypatch, reward)
    config_path = tmp_path / "model/config.json"
    config = json.loads(config_path.read_text())
    expected = config["input_digests"].pop("reward")
    config_path.write_text(json.dumps(config))
    assert read_config(train_scst(reward=reward)).input_digests["reward"] == expected
    assert "has no record of its reward code or data" in caplog.text
