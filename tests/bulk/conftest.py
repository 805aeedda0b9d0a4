import pytest
from bulk.fake_model import FakeModelSpec, SerialPool

from cutline.apps.batch_inference.run import BatchInferenceJob


@pytest.fixture
def fake_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # A worker sets it, and this restores it afterwards.
    return FakeModelSpec(tmp_path)


@pytest.fixture
def run_bulk(fake_spec):
    """Run a job in this process and return it, with its units' errors in `error_messages`."""

    def run_job(
        *inputs,
        out="out",
        format_name="jsonl",
        part_size=2,
        overwrite=False,
        model_spec=fake_spec,
        pool_class=SerialPool,
    ):
        job = BatchInferenceJob(inputs, out, format_name, part_size, overwrite)
        results = job.process_units(model_spec, pool_class(1, 1, "cpu"))
        job.error_messages = [result.error_message for result in results if result.error_message]
        return job

    return run_job
