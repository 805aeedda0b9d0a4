"""Compute and cache the encoder features of a dataset's images."""

import logging
from collections.abc import Callable, Sequence

from torch import Tensor
from tqdm import tqdm

from cutline.data.dataset import Dataset, Example
from cutline.encoders.encoder import ImageEncoder
from cutline.encoders.feature_cache import FeatureCache
from cutline.training.distributed import DistributedContext

log = logging.getLogger(__name__)


def cache_features(
    dataset: Dataset, encoder: ImageEncoder, distributed: DistributedContext
) -> Callable[[Sequence[Example]], Tensor]:
    """Encode the images that are not cached, and return a function that reads the features of examples.

    Images that cannot be decoded are removed from `dataset`.
    """
    cache = FeatureCache(encoder)
    images = {example.digest: example.image for example in dataset.examples}
    errors_by_digest: dict[bytes, str] = {}
    # Each process encodes its shard, then any image that another process cached on a different disk.
    local_images = dict(distributed.get_local_shard(list(images.items())))
    for required_images in (local_images, images):
        missing_images = cache.find_missing(
            {digest: image for digest, image in required_images.items() if digest not in errors_by_digest}
        )
        if missing_images:
            log.info(
                "Computing the features of %s images. They are cached for later runs.",
                f"{len(missing_images):,}",
            )
        with distributed.synchronize_errors():
            results = tqdm(
                cache.encode_and_store(missing_images),
                desc="features",
                total=len(missing_images),
                leave=False,
                unit="image",
                disable=None if distributed.is_main_process else True,  # None: shown only on a terminal.
            )
            local_errors = [(digest, error.reason) for digest, error in results if error]
        errors_by_digest |= distributed.all_gather_objects(local_errors)
    dataset.exclude_images(errors_by_digest)
    return lambda examples: cache.read_features([example.digest for example in examples])
