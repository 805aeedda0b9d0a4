import gc
import os

import pytest

# These start first. Otherwise one of them would keep a single worker busy after the others had finished.
SLOWEST = [
    "test_every_method",
    "test_real_models",
    "test_unpaired",
    "test_trainer",
    "test_model",
    "test_page_storage",
    "test_page_actions",
    "test_format1_models",
    "test_resuming",
    "test_cluster",
    "test_features",
    "test_examples",
]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOWEST.index(item.path.stem) if item.path.stem in SLOWEST else len(SLOWEST))


def pytest_collection_finish():
    """Keep the garbage collector from traversing the imported libraries again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_cache_directory(tmp_path_factory):
    """A cache that the workers of one run share."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    return directory / "shared-cache"


@pytest.fixture(scope="session", autouse=True)
def isolated_data_directory(tmp_path_factory):
    """A server writes its page's storage key there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_DATA", str(tmp_path_factory.mktemp("data")))
        yield
