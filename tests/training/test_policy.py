from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import cutline
from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.layers.state import BatchedState
from cutline.models.caption_model import AutoregressiveModel
from cutline.text.vocabulary import Vocabulary
from cutline.training import policy_gradient
from cutline.training.composite_reward import create_composite_reward
from cutline.training.dataloader import Batch
from cutline.training.rollouts import RolloutPrefix, sample_rollouts

REWARDS = {"x": 5.0, "y": 6.0, "x x": 4.0, "x y": 7.0, "y x": 5.5, "y y": 4.5}


@dataclass(frozen=True)
class LengthState(BatchedState):
    word_count: torch.Tensor


class TabularPolicy(AutoregressiveModel):
    """A policy small enough to enumerate: one or two words out of x and y.

    The unknown token has the largest logit, so a sampler that does not mask it fails the tests.
    """

    tokenizer = Vocabulary(("", "?", " x", " y"))
    decoder_start_token_id = 0
    encode_caption = format_caption = None

    def __init__(self):
        # One row each for the start, after x and after y.
        self.logits = torch.tensor([[0, 2, 0.4, 0], [0.3, 2, 0, 0.1], [0, 2, 0.5, 0.2]], requires_grad=True)

    def get_default_options(self, detail=False):
        return cutline.Options()

    def init_state(self, features, options):
        return LengthState(torch.zeros(len(features), dtype=torch.long))

    def decode_step(self, token_ids, state):
        logits = self.logits[(token_ids[:, 0] - 1).clamp(min=0)]
        is_banned = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])[state.word_count.clamp(max=2)]
        return DecoderOutput((logits - 1e4 * is_banned)[:, None], LengthState(state.word_count + 1))

    def compute_logits(self, hidden):
        return hidden

    def compute_expected_reward(self):
        first_probabilities = self.logits[0, 2:].softmax(0)
        second_probabilities = self.logits[1:, [0, 2, 3]].softmax(1)
        return sum(
            first_probabilities[i] * second_probabilities[i, j] * REWARDS[first_word + second_word]
            for i, first_word in enumerate("xy")
            for j, second_word in enumerate(["", " x", " y"])
        )


def compute_rewards(captions, image_indices, batch):
    return torch.tensor([REWARDS[caption.text] for caption in captions])


def compute_zero_baseline(rewards, batch):
    return 0


def compute_gradient(model, loss):
    return torch.autograd.grad(loss, model.logits)[0]


def estimate_gradient(model, baseline, image_count, sample_count=4):
    batch = Batch(torch.zeros(image_count), [], [], [])
    metrics = policy_gradient.compute_policy_gradient_loss(
        model, batch, compute_rewards, baseline, sample_count
    )
    return compute_gradient(model, metrics["loss"])


@pytest.mark.parametrize("name", ["mean", "greedy", "running"])
def test_baseline_is_unbiased_and_reduces_variance(name):
    torch.manual_seed(0)
    model = TabularPolicy()
    moving_average = policy_gradient.MovingAverageBaseline()
    moving_average(torch.tensor([5.0]), None)
    baseline = {
        "mean": policy_gradient.compute_leave_one_out_baseline,
        "greedy": policy_gradient.create_greedy_baseline(model, compute_rewards),
        "running": moving_average,
    }[name]
    expected = compute_gradient(model, -model.compute_expected_reward())
    estimates = torch.stack([estimate_gradient(model, baseline, 100) for _ in range(30)])
    without_baseline = torch.stack([estimate_gradient(model, compute_zero_baseline, 100) for _ in range(15)])
    assert (estimates.mean(0) - expected).norm() < 0.07 * expected.norm()
    assert estimates.var(0).sum() < without_baseline.var(0).sum() / 4


def test_monte_carlo_loss_is_unbiased_and_reduces_variance():
    torch.manual_seed(0)
    model = TabularPolicy()
    batch = Batch(torch.zeros(100), [], [], [])
    expected = compute_gradient(model, -model.compute_expected_reward())
    losses = (
        policy_gradient.compute_monte_carlo_loss(model, batch, compute_rewards, 3)["loss"] for _ in range(60)
    )
    estimates = torch.stack([compute_gradient(model, loss) for loss in losses])
    without_rollouts = torch.stack(
        [estimate_gradient(model, compute_zero_baseline, 100, sample_count=1) for _ in range(15)]
    )
    assert (estimates.mean(0) - expected).norm() < 0.1 * expected.norm()
    assert estimates.var(0).sum() < without_rollouts.var(0).sum() / 4


def test_rollouts_keep_prefixes_and_share_their_decoder_rows():
    torch.manual_seed(0)
    model = TabularPolicy()
    decode_step = model.decode_step
    row_counts = []

    def record_row_count(token_ids, state):
        row_counts.append(len(token_ids))
        return decode_step(token_ids, state)

    model.decode_step = record_row_count
    prefixes = [RolloutPrefix(0, (3, 2, 0), length) for length in (1, 2, 3)] * 500
    texts = [rollout.text for rollout in sample_rollouts(model, torch.zeros(1), prefixes)]
    assert set(texts[1::3]) == set(texts[2::3]) == {"y x"} and row_counts[:2] == [1, 1]
    frequencies = [texts[::3].count(text) / 500 for text in ("y", "y x", "y y")]
    assert frequencies == pytest.approx(model.logits[2, [0, 2, 3]].softmax(0).tolist(), abs=0.06)


def test_weighted_nll_has_no_eos_gradient_in_a_forced_prefix():
    def compute_eos_gradient(prefix_length):
        model = TabularPolicy()
        loss = policy_gradient.compute_weighted_nll(
            model, torch.zeros(1), [Hypothesis(0, (2, 3))], [0], torch.ones(1, 1), [prefix_length]
        )
        return compute_gradient(model, loss)[1, 0]

    assert compute_eos_gradient(2) == 0 < compute_eos_gradient(1)


def test_greedy_baseline_gives_no_gradient_for_the_greedy_caption():
    model = TabularPolicy()
    model.logits.data *= 30
    model.logits.data[1, 0] = 25
    assert not estimate_gradient(
        model, policy_gradient.create_greedy_baseline(model, compute_rewards), 3
    ).any()
    assert estimate_gradient(model, compute_zero_baseline, 3).any()


def test_leave_one_out_advantages_sum_to_zero():
    rewards = torch.tensor([[1.0, 2, 6], [0, 0, 3]])
    advantages = rewards - policy_gradient.compute_leave_one_out_baseline(rewards, None)
    assert advantages.tolist() == [[-3, -1.5, 4.5], [-1.5, -1.5, 3]]


def test_moving_average_baseline_uses_only_earlier_rewards():
    baseline = policy_gradient.MovingAverageBaseline()
    values = [baseline(torch.tensor([reward]), None).item() for reward in (10.0, 20.0, 1000.0)]
    assert values == pytest.approx([0, 10, (0.09 * 10 + 0.1 * 20) / 0.19])


def compute_metric_reward(expression, text, status=HypothesisStatus.FINISHED):
    """Return the reward of `text` against the reference "two cats sleep with a toy"."""
    references = ["a dog runs on the grass", "two cats sleep with a toy", "a bird"]
    examples = [SimpleNamespace(captions=[reference]) for reference in references]
    reward = create_composite_reward(expression, SimpleNamespace(examples=examples))
    return reward([Hypothesis(0, text=text, status=status)], [0], Batch(None, [1], [], [])).item()


def test_cider_reward_counts_eos():
    text = "two cats sleep with a toy"
    assert compute_metric_reward("cider", text) == pytest.approx(10)
    assert compute_metric_reward("cider", text, HypothesisStatus.TRUNCATED) < 9.5


def test_composite_reward_is_a_weighted_sum_of_products():
    text = "two cats sleep with a dog"
    cider, bleu, rouge = (compute_metric_reward(metric, text) for metric in ("cider", "bleu", "rouge"))
    assert min(cider, bleu, rouge) > 0.5
    weighted_sum = compute_metric_reward("CIDEr, bleu=2, rouge=0.5", text)
    assert weighted_sum == pytest.approx(cider + 2 * bleu + 0.5 * rouge)
    assert compute_metric_reward("cider * bleu=2, rouge", text) == pytest.approx(2 * cider * bleu + rouge)


@pytest.fixture(scope="module")
def undertrained_model(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("undertrained"), "transformer", steps=25, hold_out=0.2)


@pytest.fixture(scope="module")
def undertrained_scores(undertrained_model, load, scenes):
    return cutline.evaluate(load(undertrained_model), scenes)


@pytest.mark.parametrize("baseline", ["mean", "greedy", "running"])
def test_scst_improves_held_out_cider(
    baseline, undertrained_model, undertrained_scores, train, load, scenes, tmp_path
):
    tuned = train(
        tmp_path,
        "scst",
        start=undertrained_model,
        baseline=baseline,
        steps=100,
        learning_rate=2e-3,
        patience=0,
    )
    scores = cutline.evaluate(load(tuned), scenes)
    assert scores.images == undertrained_scores.images
    assert scores["CIDEr"] > undertrained_scores["CIDEr"] + 1
    assert scores["bad_endings"] == 0


def test_scst_updates_a_pretrained_model(train, load, pretrained, few_scenes, held_out_examples, tmp_path):
    tuned = train(
        tmp_path, "scst", few_scenes, start=pretrained, steps=2, batch_size=2, hold_out=0, learning_rate=0.01
    )
    image = held_out_examples[0].image
    initial_logprob = load(pretrained).caption(image, opening="A").logprob
    assert load(tuned).caption(image, opening="A").logprob != initial_logprob
