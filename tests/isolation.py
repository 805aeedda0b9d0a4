"""For tests of tiny models. In a conftest.py: `from isolation import isolated_environment  # noqa: F401`."""

from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

from cutline.runtime import device
from cutline.utils.filesystem import get_cache_directory

SAVE_FIGURE = Figure.savefig  # For the test that examines a learning curve.


def save_figure_unless_learning_curve(figure, destination, **options):
    """Rendering a learning curve takes longer than many of these training runs."""
    if all(axes.get_xlabel() == "step" for axes in figure.axes):
        Path(destination).touch()
    else:
        SAVE_FIGURE(figure, destination, **options)


@pytest.fixture(scope="module", autouse=True)
def isolated_environment(request, tmp_path_factory):
    """Use one cache per test directory, one thread, and no OpenVINO: compiling a tiny model saves no time.

    The scope is the module, because an xdist worker may run a module of another directory next.
    """
    cache_directory = tmp_path_factory.getbasetemp() / f"{request.path.parent.name}-cache"
    if not cache_directory.exists():
        cache_directory.mkdir()
        (cache_directory / "meteor").symlink_to(get_cache_directory("meteor"))  # Its index is slow to build.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", save_figure_unless_learning_curve)
        patch.setenv("CUTLINE_CACHE", str(cache_directory))
        patch.setattr(device, "find_spec", lambda name: None)
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        yield
        torch.set_num_threads(previous_thread_count)
