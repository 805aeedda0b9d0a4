"""Compare training, beam search and feature extraction with baselines, and measure training memory.

    python benchmarks/training_speed.py FLICKR8K [features] [up_down] [memory]

Run it on an idle machine.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from timing import CUTLINE_COMMAND, compare_throughput, time_command
from up_down_baseline import PlainUpDown

from cutline.data.dataset import read_dataset
from cutline.data.readers import read_captions
from cutline.decoding.options import Options
from cutline.encoders.encoder import DEFAULT_ENCODER, PretrainedImageEncoder
from cutline.encoders.features import BOX_DIM, ImageFeatures
from cutline.methods.attention.up_down import METHOD, UpDown
from cutline.methods.base import AttentionConfig
from cutline.runtime.device import select_device_config
from cutline.storage.hub import resolve_model_directory
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.dataloader import TrainingData
from cutline.training.distributed import DistributedContext
from cutline.training.malloc_tuning import reuse_freed_memory
from cutline.training.optimizer import MasterWeights, MuonAdamW, get_hidden_matrices
from cutline.training.stages import OptimizationStage

VOCAB_SIZE = 3000
HIDDEN_SIZE = 512
REGION_COUNT = 49
FEATURE_DIM = 768
BATCH_SIZE = 32  # images
CAPTIONS_PER_IMAGE = 5
MAX_LENGTH = 20
STEPS_PER_ROUND = 3
LEARNING_RATE = 1e-6


def benchmark_up_down(flickr):
    """Time training and beam search on random features, and on random captions with Flickr8k's lengths."""
    reuse_freed_memory()  # The baseline benefits too.
    distributed = DistributedContext(select_device_config())
    rng = np.random.default_rng(0)
    vocabulary = Vocabulary(("", "?", *(f" w{token_id}" for token_id in range(2, VOCAB_SIZE))))

    def randomize_words(caption):
        length = min(MAX_LENGTH, len(caption.removesuffix(" .").split()))
        return vocabulary.decode(rng.integers(2, VOCAB_SIZE, length).tolist())

    images = read_captions(flickr / "Flickr8k.token.txt").images
    examples = [SimpleNamespace(captions=list(map(randomize_words, image.captions))) for image in images]
    device = distributed.device_config.device
    features = torch.rand(4 * BATCH_SIZE, 1 + REGION_COUNT, FEATURE_DIM + BOX_DIM, device=device).half()
    regions = ImageFeatures.from_packed(features).regions.float()
    encoder = SimpleNamespace(shape=features.shape[1:], device_config=distributed.device_config)
    config = AttentionConfig(hidden_size=HIDDEN_SIZE, attention_size=HIDDEN_SIZE, region_dropout=0)
    model = UpDown(config, vocabulary, encoder).to(device)
    recipe = METHOD.recipe.apply_overrides({"batch_size": BATCH_SIZE})
    training_data = TrainingData(examples, lambda batch: features[: len(batch)], model, recipe)
    [stage] = METHOD.build_stages(model, training_data)
    assert isinstance(stage, OptimizationStage)
    weights = MasterWeights(model, model.device_config.dtype)
    optimizer = MuonAdamW(stage.parameters, get_hidden_matrices(model), weights, recipe, distributed)
    baseline = PlainUpDown(VOCAB_SIZE, FEATURE_DIM, HIDDEN_SIZE).to(device)
    baseline_optimizer = torch.optim.Adam(baseline.parameters(), LEARNING_RATE)
    batch_indices = count()
    baseline_batch_indices = count()

    def train_cutline():
        for _ in range(STEPS_PER_ROUND):
            batch = training_data.get_batch(next(batch_indices), distributed)
            optimizer.backward_and_step(stage.objective(batch)["loss"], LEARNING_RATE)

    def train_baseline():
        for _ in range(STEPS_PER_ROUND):
            batch = training_data.get_batch(next(baseline_batch_indices), distributed)
            captions = [torch.tensor([EOS_TOKEN_ID, *token_ids]) for token_ids in batch.caption_token_ids]
            baseline_optimizer.zero_grad()
            padded = torch.nn.utils.rnn.pad_sequence(captions, batch_first=True, padding_value=-1).to(device)
            baseline.compute_loss(regions[:BATCH_SIZE], padded).backward()
            torch.nn.utils.clip_grad_value_(baseline.parameters(), 0.1)
            baseline_optimizer.step()

    caption_count = STEPS_PER_ROUND * CAPTIONS_PER_IMAGE * BATCH_SIZE
    compare_throughput("training captions/s", caption_count, train_cutline, train_baseline, round_count=7)

    model.eval()
    baseline.eval()
    model.lm_head.bias.data[EOS_TOKEN_ID] = -1e4  # Never stop early, so both decode `MAX_LENGTH` steps.
    options = Options(beam=3, max_length=MAX_LENGTH - 1)
    for batch_size in (BATCH_SIZE, 4 * BATCH_SIZE):
        compare_throughput(
            f"beam-3 images/s, in batches of {batch_size}",
            batch_size,
            partial(model.generate, features[:batch_size], options),
            partial(baseline.run_beam_search, regions[:batch_size], 3, MAX_LENGTH),
            round_count=5,
        )


@torch.inference_mode()
def benchmark_encoder(flickr):
    transformers.logging.set_verbosity_error()
    model_directory = resolve_model_directory(DEFAULT_ENCODER)
    encoder = PretrainedImageEncoder.from_directory(model_directory, select_device_config("cpu"))
    pixels = [encoder.preprocess_image(file) for file in sorted(flickr.glob("images/*.jpg"))[-32:]]
    pixel_values = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 127.5 - 1
    fp32_model = transformers.SiglipVisionModel.from_pretrained(model_directory, dtype=torch.float32)
    baseline = transformers.SiglipVisionModel.from_pretrained(model_directory, dtype=torch.bfloat16)

    def run_cutline():
        return [encoder.encode(pixels[start : start + 16]) for start in (0, 16)]

    def run_baseline():
        return [baseline(batch.bfloat16()) for batch in pixel_values.split(8)]

    compare_throughput("SigLIP images/s", len(pixels), run_cutline, run_baseline, round_count=3)
    reuse_freed_memory()
    label = "  with Cutline's allocator settings for the baseline too"
    compare_throughput(label, len(pixels), run_cutline, run_baseline, round_count=3)

    features = ImageFeatures.from_packed(encoder.encode(pixels))
    fp32_output = fp32_model(pixel_values)
    feature_map = fp32_output.last_hidden_state.mT.unflatten(2, (14, 14))  # (batch, hidden, 14, 14)
    fp32_grid = torch.nn.functional.avg_pool2d(feature_map, 2).flatten(2).mT  # (batch, 49, hidden)
    for name, actual, expected in (
        ("pooled", features.pooled, fp32_output.pooler_output),
        ("grid", features.regions, fp32_grid),
    ):
        cosines = torch.cosine_similarity(actual, expected, dim=-1)
        print(f"  cosine to fp32, {name}: mean {cosines.mean():.4f}, lowest {cosines.min():.4f}")


def benchmark_memory(flickr):
    """Measure peak memory over the default recipe's first 200 steps: one epoch of the larger dataset."""
    examples = read_dataset(flickr).get_split("train")
    for image_count in (600, 6000):
        captions = {str(Path(example.name).resolve()): example.captions for example in examples[:image_count]}
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_file = Path(temporary_directory, "captions.json")
            data_file.write_text(json.dumps(captions))
            flags = [
                "--out",
                Path(temporary_directory, "model"),
                "--steps",
                "200",
                "--validation-images",
                "60",
            ]
            run = time_command([*CUTLINE_COMMAND, "train", data_file, *flags])
        print(f"{image_count} images: peak {run.peak_memory_mb:.0f} MB", flush=True)


BENCHMARKS = {"features": benchmark_encoder, "up_down": benchmark_up_down, "memory": benchmark_memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr", type=Path)
    parser.add_argument("benchmarks", nargs="*", metavar="|".join(BENCHMARKS))
    arguments = parser.parse_args()
    for name in arguments.benchmarks or BENCHMARKS:
        BENCHMARKS[name](arguments.flickr)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
