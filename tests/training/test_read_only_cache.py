import os
from types import SimpleNamespace

import torch

from cutline.encoders.feature_cache import FeatureCache


def test_feature_cache_reads_read_only_rows_and_appends_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    encoder = SimpleNamespace(
        fingerprint="read-only", shape=(1,), device_config=SimpleNamespace(device="cpu")
    )
    first, second, new = (bytes([index]) * 16 for index in range(3))
    FeatureCache(encoder).append_features([first, second], torch.tensor([[1.0], [2.0]]))
    [directory] = tmp_path.glob("features/*")
    expected_files = {file: file.read_bytes() for file in directory.iterdir()}
    access = os.access  # File modes do not restrict root.
    monkeypatch.setattr(
        os, "access", lambda path, mode: (path, mode) != (directory, os.W_OK) and access(path, mode)
    )

    cache = FeatureCache(encoder)
    assert list(cache.find_missing(dict.fromkeys([first, second, new]))) == [new]
    cache.append_features([new], torch.tensor([[3.0]]))
    assert cache.read_features([second, new, first, first]).tolist() == [[2.0], [3.0], [1.0], [1.0]]
    assert {file: file.read_bytes() for file in directory.iterdir()} == expected_files
