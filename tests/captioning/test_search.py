import math
import re
import time
import zlib
from collections import Counter
from concurrent.futures import CancelledError
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutline import CutlineError, Options
from cutline.decoding.cancellation import set_cancel_condition
from cutline.decoding.constraints import compile_phrase_pattern
from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import HypothesisStatus
from cutline.decoding.search import search_nbest

deterministic = settings(derandomize=True, deadline=None, max_examples=40)
image_ids = st.integers(0, 10_000)

WORDS = (" a", " b", " c")
SUBWORDS = (" man", " m", "an", " wo", "man", " MAN", " fire", " hydrant", " a", ".", "-", "<image>")
EOS = ""
EOS_TOKEN_ID = 0


class FakeTokenizer:
    eos_token_id = EOS_TOKEN_ID

    def __init__(self, *tokens):
        self.tokens = [EOS, *tokens]
        self.special_token_ids = {index for index, token in enumerate(self.tokens) if token.startswith("<")}

    def encode(self, text):
        return [self.tokens.index(f" {word}") for word in text.split()]

    def decode(self, token_ids):
        return "".join(self.tokens[token_id] for token_id in token_ids).lstrip(" ")


class FakeState(list):
    """For each row, a tuple of the image id and all input token ids."""

    def select_rows(self, rows):
        return FakeState(self[row] for row in rows)


class FakeDecoder:
    """Its logits are a hash of the image id and all input tokens, so a wrong state row changes them.

    `get_probabilities`, if given, instead maps the text so far to the probabilities of the next tokens.
    """

    decoder_start_token_id = 0

    def __init__(self, *tokens, get_probabilities=None):
        self.tokenizer = FakeTokenizer(*tokens)
        self.get_probabilities = get_probabilities
        self.batch_sizes = []

    def init_state(self, features, options):
        return FakeState((image_id,) for image_id in features.tolist())

    def decode_step(self, token_ids, state):
        self.batch_sizes.append(len(token_ids))
        state = FakeState((*history, *row) for history, row in zip(state, token_ids.tolist(), strict=True))
        logprobs = torch.stack([self.compute_next_logprobs(history) for history in state])
        return DecoderOutput(logprobs[:, None], state)

    def compute_logits(self, hidden):
        return hidden

    def compute_next_logprobs(self, history):
        tokens = self.tokenizer.tokens
        if self.get_probabilities:
            probabilities = self.get_probabilities(self.tokenizer.decode(history[1:]))
            return torch.tensor([probabilities.get(token, 1e-9) for token in tokens]).log()
        generator = torch.Generator().manual_seed(zlib.crc32(repr(history).encode()))
        return (1.5 * torch.randn(len(tokens), generator=generator)).log_softmax(0)

    def compute_sequence_logprob(self, image_id, token_ids):
        logprob = 0
        for position, token_id in enumerate(token_ids):
            history = (image_id, self.decoder_start_token_id, *token_ids[:position])
            logprob += float(self.compute_next_logprobs(history)[token_id])
        return logprob


def create_table_decoder(tokens, probabilities_by_text):
    """Return a decoder that follows `probabilities_by_text`, and emits EOS after any other text."""
    return FakeDecoder(*tokens, get_probabilities=lambda text: probabilities_by_text.get(text, {EOS: 1}))


def create_scripted_decoder(*tokens):
    """Return a decoder whose most probable output is `tokens`. The second choice is always " more"."""
    next_tokens = {"".join(tokens[:index]).lstrip(" "): token for index, token in enumerate(tokens)}
    vocabulary = dict.fromkeys((*tokens, " more"))
    return FakeDecoder(
        *vocabulary, get_probabilities=lambda text: {next_tokens.get(text, EOS): 0.9, " more": 0.1}
    )


def run_search(decoder, image_id=0, **options):
    return search_nbest(decoder, torch.tensor([image_id]), Options(**options))[0]


@deterministic
@given(image_ids)
def test_beam_of_one_equals_greedy_search(image_id):
    decoder = FakeDecoder(*WORDS)
    token_ids = ()
    while EOS_TOKEN_ID not in token_ids and len(token_ids) <= 30:
        logprobs = decoder.compute_next_logprobs((image_id, decoder.decoder_start_token_id, *token_ids))
        if not token_ids:  # The default `min_length` is 1.
            logprobs[EOS_TOKEN_ID] = -math.inf
        token_ids += (int(logprobs.argmax()),)
    [best] = run_search(decoder, image_id, beam=1, max_length=30)
    assert best.token_ids == token_ids
    assert best.logprob == pytest.approx(decoder.compute_sequence_logprob(image_id, token_ids))


@deterministic
@given(image_ids, st.sampled_from([0.0, 0.7, 1.0, 2.0]))
def test_wide_beam_equals_exhaustive_search(image_id, length_penalty):
    decoder = FakeDecoder(*WORDS)

    def compute_score(token_ids):
        return decoder.compute_sequence_logprob(image_id, token_ids) / len(token_ids) ** length_penalty

    sequences = [(*ids, EOS_TOKEN_ID) for length in (1, 2, 3) for ids in product((1, 2, 3), repeat=length)]
    sequences.sort(key=compute_score, reverse=True)
    hypotheses = run_search(decoder, image_id, beam=200, n=10, max_length=3, length_penalty=length_penalty)
    assert [hypothesis.token_ids for hypothesis in hypotheses] == sequences[:10]


@deterministic
@given(
    st.lists(image_ids, min_size=2, max_size=6),
    st.sampled_from([{}, {"n": 3}, {"n": 2, "top_p": 0.9, "seed": 1}]),
)
def test_search_result_is_independent_of_batch(batch, overrides):
    decoder = FakeDecoder(*WORDS)
    options = Options(max_length=6, **overrides)

    def search_batch(ids):
        results = search_nbest(decoder, torch.tensor(ids), options, sampling_keys=ids)
        return [[hypothesis._replace(state_row=0) for hypothesis in result] for result in results]

    assert search_batch(batch) == [search_batch([image_id])[0] for image_id in batch]


def test_search_drops_finished_rows():
    decoder = FakeDecoder(*WORDS)
    results = search_nbest(decoder, torch.arange(20), Options())
    assert sum(decoder.batch_sizes) == sum(len(best.token_ids) for [best] in results)
    assert decoder.batch_sizes[0] == 20 > decoder.batch_sizes[-1]


def test_beam_search_finds_caption_that_greedy_search_misses():
    probabilities = {"": {" a": 0.6, " b": 0.4}, "a": {" a": 0.35, " b": 0.33, " c": 0.32}, "b": {" c": 1}}
    decoder = create_table_decoder(WORDS, probabilities)
    assert run_search(decoder)[0].text == "a a"
    assert run_search(decoder, beam=2)[0].text == "b c"


def test_nbest_deduplicates_tokenizations_and_letter_case():
    probabilities = {"": {" man": 0.5, " m": 0.3, " Man": 0.1, " dog": 0.1}, "m": {"an": 1}}
    decoder = create_table_decoder((" man", " m", "an", " Man", " dog"), probabilities)
    assert [hypothesis.text for hypothesis in run_search(decoder, n=2, beam=4)] == ["man", "dog"]


def test_search_returns_truncated_caption_if_none_finishes():
    decoder = FakeDecoder(*WORDS, get_probabilities=lambda text: {" a": 0.7, " b": 0.2, " c": 0.1})
    for beam_size in (1, 3):
        [best] = run_search(decoder, beam=beam_size, max_length=4)
        assert (best.text, best.status) == ("a a a a", HypothesisStatus.TRUNCATED)


def test_search_truncates_endless_word():
    [best] = run_search(FakeDecoder("x", get_probabilities=lambda text: {"x": 1}), max_length=2)
    assert best.status is HypothesisStatus.TRUNCATED


@deterministic
@given(image_ids, st.sampled_from([{}, {"n": 4}, {"n": 4, "top_k": 2, "seed": 0}]))
def test_constraints_hold_in_greedy_beam_and_sampling_search(image_id, overrides):
    constraints = {"ban": ["man", "fire hydrant"], "no_repeat": 2, "min_length": 3, "max_length": 6}
    hypotheses = run_search(FakeDecoder(*SUBWORDS), image_id, opening="a", **constraints, **overrides)
    assert hypotheses
    for hypothesis in hypotheses:
        words = re.findall(r"\w+", hypothesis.text.lower())
        bigrams = list(pairwise(words))
        assert words[0] == "a"
        assert "man" not in words
        assert not re.search(r"\bfire[ -]hydrant\b", hypothesis.text)
        assert len(set(bigrams)) == len(bigrams)
        assert len(hypothesis.text.split()) <= 6
        assert len(hypothesis.text.split()) >= 3 or hypothesis.status is HypothesisStatus.TRUNCATED
        assert "<image>" not in hypothesis.text


@pytest.mark.parametrize(
    ("tokens", "is_allowed"),
    [((" wo", "man"), True), ((" woman",), True), ((" m", "an"), False), ((" Man",), False)],
)
def test_ban_matches_whole_words(tokens, is_allowed):
    [best] = run_search(create_scripted_decoder(" a", *tokens), ban="man")
    assert (best.text == "a" + "".join(tokens)) is is_allowed


@pytest.mark.parametrize("phrase", ["- - - - - - y", "x - - - - - - y", "- - - - - - -"])
@pytest.mark.parametrize("dash", ["-", "- "])
def test_phrase_pattern_does_not_backtrack_over_dashes(phrase, dash):
    """With 60 dashes, a backtracking pattern takes about a second, so the test fails instead of hanging."""
    pattern = compile_phrase_pattern(phrase)
    start_time = time.thread_time()
    match = pattern.search(f"x {dash * 60}z")
    assert time.thread_time() - start_time < 0.1
    assert bool(match) == (dash * 6 + "-" == phrase)
    assert pattern.search(f"a {phrase} b")


def test_opening_selects_most_probable_prefix():
    probabilities = {"": {" in": 0.7, " two": 0.2, " a": 0.1}, "two": {" dogs": 1}}
    decoder = create_table_decoder((" in", " two", " a", " dogs"), probabilities)
    [best] = run_search(decoder, opening=["a", "two"])
    assert (best.text, best.logprob) == ("two dogs", pytest.approx(math.log(0.2)))
    assert run_search(decoder, opening=["a", "two"], ban="two")[0].text == "a"


def test_opening_ends_at_word_boundary():
    assert run_search(create_scripted_decoder(" cat", "tle"), opening="cat")[0].text == "cat more"


@pytest.mark.parametrize(
    ("tokens", "sentence_count", "expected"),
    [
        ("A| dog|.| It| runs|.", 1, "A dog."),
        ("A| dog|.| It| runs|.| Fast|.", 2, "A dog. It runs."),
        ("A| dog|.| It| runs|.", 0, "A dog. It runs."),
        ("A| 3|.|5| inch| disk|.| Old", 1, "A 3.5 inch disk."),
        ("On| example|.|com| today|.|\n|Next", 1, "On example.com today."),
        ("In| St|.| Louis|.| Yes", 1, "In St. Louis."),
        ("From| Acme| Ltd|.| The| sum", 1, "From Acme Ltd."),
        ('It| says| "|Stop|.| Go|.|"| It| is', 1, 'It says "Stop. Go."'),
    ],
)
def test_search_stops_after_last_sentence(tokens, sentence_count, expected):
    [best] = run_search(create_scripted_decoder(*tokens.split("|")), sentences=sentence_count)
    assert (best.text, best.status) == (expected, HypothesisStatus.FINISHED)


def test_min_length_delays_sentence_end():
    def get_probabilities(text):
        return {EOS: 1} if "." in text else {".": 0.9, " go": 0.1}

    decoder = FakeDecoder(" go", ".", get_probabilities=get_probabilities)
    assert run_search(decoder, sentences=1, min_length=3, opening="go")[0].text == "go go go."


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.04]),
        ({"top_k": 2}, [0.5, 0.3, 0]),
        ({"top_p": 0.75}, [0.5, 0.3, 0]),
        ({"top_p": 0.4}, [1, 0, 0]),
        ({"temperature": 1, "ban": "a"}, [0, 0.3, 0.2]),
        ({"top_k": 1, "ban": "a"}, [0, 1, 0]),
    ],
)
def test_sampling_follows_distribution(options, weights):
    sample_count = 2000
    decoder = create_table_decoder(WORDS, {"": {" a": 0.5, " b": 0.3, " c": 0.2}})
    results = search_nbest(decoder, torch.zeros(sample_count), Options(seed=0, **options))
    counts = Counter(best.text for [best] in results)
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[word] / sample_count for word in "abc"] == pytest.approx(expected, abs=0.03)


def test_seed_makes_sampling_reproducible():
    def sample_captions(seed):
        return search_nbest(FakeDecoder(*WORDS), torch.arange(30), Options(temperature=1, seed=seed))

    assert sample_captions(1) == sample_captions(1) != sample_captions(2)
    assert sample_captions(None) != sample_captions(None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"beam": 0}, "`beam` must be an integer of at least 1"),
        ({"n": 2.5}, "`n` must be an integer"),
        ({"temperature": math.nan}, "`temperature` must be"),
        ({"min_length": 9, "max_length": 3}, "`min_length=9` must not exceed `max_length=3`"),
        ({"beam": 3, "top_k": 5}, "`beam` above 1 cannot be combined with sampling"),
        ({"beams": 3}, "unknown option 'beams'"),
        ({"opening": "a b", "ban": "b"}, "banned word"),
        ({"prompt": "x" * 3000}, "`prompt` .* at most 2000 characters"),
        ({"ban": "x" * 3000}, "`ban` .* at most 2000 characters"),
        ({"best": "false"}, "`best` must be True or False"),
        ({"literal_prompt": True}, "unknown option"),
    ],
)
def test_search_rejects_invalid_options(overrides, message):
    with pytest.raises(CutlineError, match=message):
        search_nbest(FakeDecoder(*WORDS), torch.zeros(1), Options().apply_overrides(**overrides))


def test_search_stops_at_next_step_after_cancellation():
    decoder = FakeDecoder(*WORDS)
    with set_cancel_condition(lambda: len(decoder.batch_sizes) == 3), pytest.raises(CancelledError):
        run_search(decoder, min_length=20)
    assert len(decoder.batch_sizes) == 3


def test_options_repr_matches_stored_resume_keys():
    assert repr(Options().apply_overrides(prompt="Who?", ban="b", beam=2)) == (
        "Options(prompt='Who?', beam=2, n=1, best=False, length_penalty=1.0, min_score=None, lookahead=0.0, "
        "temperature=None, top_k=None, top_p=None, seed=None, min_length=1, max_length=40, sentences=0, "
        "no_repeat=0, ban=('b',), opening=(), keyword=(), keywords='', style='', emphasis=0.0, box=(), "
        "regions=0, paragraph=False, each=())"
    )


def test_best_prefers_consensus_to_most_probable_caption():
    probabilities = {"": {" cat": 0.28, " dog": 0.72}, "dog": {" runs": 0.36, " sits": 0.33, " naps": 0.31}}
    decoder = create_table_decoder((" cat", " dog", " runs", " sits", " naps"), probabilities)

    def get_best_text(**overrides):
        options = Options(beam=4, length_penalty=0).apply_overrides(**overrides)
        return search_nbest(decoder, torch.tensor([0]), options)[0][0].text

    assert get_best_text() == "cat"
    assert get_best_text(best=True, beam=4).startswith("dog")
    assert get_best_text(best=True, beam=4, keyword="naps") == "dog naps"
    assert Options().apply_overrides(best=True).beam == 8
