"""Train the default model's soft prompt on COCO captions, and overwrite the one in the package.

    python benchmarks/train_soft_prompt.py COCO    where COCO contains train/ and captions_train.json

    loss = cross-entropy + PERSON_PENALTY * p(a word for a person), if the image's caption mentions no person

Images with five captions are held out for caption_settings.py. Afterwards, increment `GENERATION_REVISION`
in pipelines/captioner.py.
"""

import random
import sys
from pathlib import Path

import torch
from caption_quality import read_references

import cutline
from cutline.decoding.decoder import PAD_TOKEN_ID
from cutline.metrics.coco_categories import find_object_mentions, list_category_names
from cutline.models.caption_model import CaptionModel
from cutline.models.pretrained.modeling import build_modules
from cutline.models.pretrained.smolvlm import BRIEF_OPTIONS, SmolVLM
from cutline.models.pretrained.soft_prompt import SOFT_PROMPT_PATH, save_soft_prompt
from cutline.text.ptb import tokenize_lines
from cutline.training.malloc_tuning import reuse_freed_memory
from cutline.training.schedule import compute_lr_scale

STEP_COUNT = 230
BATCH_SIZE = 8
LEARNING_RATE = 0.02
PERSON_PENALTY = 6
PREFILL_BATCH_SIZE = 16


def encode_files(model: CaptionModel, files):
    return torch.cat([model.encoder.encode([model.encoder.preprocess_image(file)]) for file in files])


class PrefixCachedModel:
    """The language model with each image's KV cache, which is constant as the image precedes the prompt."""

    def __init__(self, model: SmolVLM, features):
        self.dtype = model.device_config.dtype
        self.decoder_start_token_id = model.decoder_start_token_id
        module_specs = build_modules(model.encoder.directory, self.dtype)
        self.language_model = module_specs["language"].module
        self.lm_head = module_specs["head"].module
        self.kv_caches: list[torch.Tensor] = []  # Per image: (2 * layers, kv_heads, length, head_dim).
        for batch in features.to(self.dtype).split(PREFILL_BATCH_SIZE):
            prefix_ids = torch.tensor([model.image_prefix_ids] * len(batch))
            empty_cache = [
                spec.create_zeros(len(batch))[:, :, :0].to(self.dtype)
                for spec in module_specs["language"].kv_cache
            ]
            _, *kv_cache = self.language_model(
                prefix_ids, batch, prefix_ids[:, :0], torch.arange(len(batch)), *empty_cache
            )
            self.kv_caches.extend(torch.stack(kv_cache, dim=1))

    def compute_logprobs(self, soft_prompt, image_indices, targets):
        """Return (token_count, vocab_size), with a row for each non-padding token of `targets`."""
        batch_size = len(image_indices)
        input_ids = torch.nn.functional.pad(
            targets[:, :-1].clamp(min=0), (1, 0), value=self.decoder_start_token_id
        )
        kv_cache = torch.stack([self.kv_caches[index] for index in image_indices], dim=1)
        prompt_embeddings = soft_prompt.to(self.dtype).expand(batch_size, -1, -1)
        hidden, *_ = self.language_model(
            input_ids[:, :0], prompt_embeddings, input_ids, torch.arange(batch_size), *kv_cache
        )
        [logits] = self.lm_head(hidden[:, -input_ids.shape[1] :][targets != PAD_TOKEN_ID])
        return logits.float().log_softmax(1)


def train_soft_prompt(model: SmolVLM, features, captions):
    """Return the soft prompt (prompt_length, hidden), initialized from the default prompt's embeddings."""
    cached_model = PrefixCachedModel(model, features)
    rng = random.Random(0)
    token_ids = [
        torch.tensor([*model.encode_caption(caption), model.tokenizer.eos_token_id]) for caption in captions
    ]
    has_no_person = torch.tensor(
        ["person" not in find_object_mentions(line) for line in tokenize_lines(captions)]
    )
    person_encodings = map(model.tokenizer.encode, list_category_names("person"))
    person_token_ids = [encoding[0] for encoding in person_encodings if len(encoding) == 1]
    prompt_ids = torch.tensor(model.encode_prompt(BRIEF_OPTIONS.prompt))
    soft_prompt = cached_model.language_model.llama.embed_tokens(prompt_ids).float().requires_grad_()

    optimizer = torch.optim.Adam([soft_prompt], betas=(0.9, 0.98))
    remaining_indices: list[int] = []
    for step in range(STEP_COUNT):
        if len(remaining_indices) < BATCH_SIZE:
            remaining_indices = rng.sample(range(len(captions)), len(captions))
        image_indices = remaining_indices[:BATCH_SIZE]
        remaining_indices = remaining_indices[BATCH_SIZE:]
        targets = torch.nn.utils.rnn.pad_sequence(
            [token_ids[index] for index in image_indices], batch_first=True, padding_value=PAD_TOKEN_ID
        )
        token_mask = targets != PAD_TOKEN_ID
        logprobs = cached_model.compute_logprobs(soft_prompt, image_indices, targets)
        person_probabilities = logprobs[:, person_token_ids].exp().sum(dim=1)
        is_penalized = has_no_person[image_indices, None].expand_as(token_mask)[token_mask]
        penalty = (person_probabilities * is_penalized).mean()
        loss = torch.nn.functional.nll_loss(logprobs, targets[token_mask]) + PERSON_PENALTY * penalty
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(soft_prompt, 1)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * compute_lr_scale(step, STEP_COUNT)
        optimizer.step()
        print(f"step {step + 1} of {STEP_COUNT}: loss {loss.item():.2f}", flush=True)
    return soft_prompt.detach()


def main(coco):
    reuse_freed_memory()
    references = read_references(coco / "captions_train.json")
    names = sorted(name for name in references if len(references[name]) < 5)
    model = cutline.load().model
    assert isinstance(model, SmolVLM)
    features = encode_files(model, [coco / "train" / name for name in names])
    soft_prompt = train_soft_prompt(model, features, [references[name][0] for name in names])
    save_soft_prompt(SOFT_PROMPT_PATH, soft_prompt, model.encoder.directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
