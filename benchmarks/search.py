"""Measure the query latency of image search, once the index is loaded.

    python benchmarks/search.py FLICKR8K [MODEL...]

The first index has 100,000 files. Encoding them would take over an hour, so random embeddings are written to
a temporary cache. The others are of Flickr8k, for SigLIP and for each MODEL. Run it on an idle machine.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import cutline
from cutline.data.dataset import read_dataset
from cutline.data.image_storage import compute_digest
from cutline.pipelines.model_loading import load_image_text_scorer
from cutline.retrieval.embedding_store import EmbeddingStore
from cutline.runtime.device import select_device_config
from cutline.utils.filesystem import get_cache_directory

SYNTHETIC_IMAGE_COUNT = 100_000


def print_latency(label, image_directory, model, queries):
    start_time = time.perf_counter()
    index = cutline.Index(image_directory, model)
    index.images("a first query loads the text tower")
    load_seconds = time.perf_counter() - start_time
    latencies = []
    for query in queries:
        start_time = time.perf_counter()
        index.images(query)
        latencies.append(time.perf_counter() - start_time)
    print(f"{label}, {len(index.files):,} images: loaded in {load_seconds:.1f} s, ", end="")
    print(f"query {1000 * median(latencies):.0f} ms (slowest {1000 * max(latencies):.0f})", flush=True)


def benchmark_synthetic_index(queries):
    with tempfile.TemporaryDirectory() as temporary_directory:
        (Path(temporary_directory) / "compiled").symlink_to(get_cache_directory("compiled"))
        previous_cache = os.environ.get("CUTLINE_CACHE", "")
        os.environ["CUTLINE_CACHE"] = temporary_directory
        image_directory = Path(temporary_directory, "images")
        image_directory.mkdir()
        for index in range(SYNTHETIC_IMAGE_COUNT):
            (image_directory / f"{index}.jpg").write_bytes(b"%d" % index)
        embeddings = torch.nn.functional.normalize(torch.randn(SYNTHETIC_IMAGE_COUNT, 768))
        cache = EmbeddingStore(*load_image_text_scorer("siglip", select_device_config()))._cache
        cache.append_features(
            [compute_digest(b"%d" % index) for index in range(SYNTHETIC_IMAGE_COUNT)], embeddings
        )
        print_latency("siglip", image_directory, "siglip", queries)
        print_latency("siglip, opened again", image_directory, "siglip", queries)
        os.environ["CUTLINE_CACHE"] = previous_cache


def main(flickr, *models):
    queries = [example.captions[0] for example in read_dataset(flickr).get_split("val")[:20]]
    benchmark_synthetic_index(queries)
    for model in ("siglip", *models):
        print_latency(Path(model).name, Path(flickr, "images"), model, queries)


if __name__ == "__main__":
    main(*sys.argv[1:])
