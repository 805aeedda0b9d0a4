"""Trace a model's PyTorch modules and compile them with OpenVINO. Runs as a child process."""

import shutil
import sys
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch

from cutline.errors import CutlineError
from cutline.runtime.device import DeviceConfig, select_device_config
from cutline.runtime.openvino_backend import get_cpu_settings
from cutline.runtime.openvino_import import openvino
from cutline.runtime.sessions import ModuleSpec
from cutline.utils.filesystem import write_atomically


def export_model(builder: str, directory: Path, device_config: DeviceConfig, output_directory: Path) -> None:
    """Write the compiled form of each module that `builder` defines to `output_directory`."""
    specs: dict[str, ModuleSpec] = resolve_name(builder)(directory, "auto")
    for name in list(specs):
        graph_path = output_directory / f"{name}.xml"
        _save_graph(specs.pop(name), device_config, graph_path)  # `pop` frees the module once it is saved.
        _compile_graph(graph_path, device_config)


def _save_graph(spec: ModuleSpec, device_config: DeviceConfig, graph_path: Path) -> None:
    # 16-bit weights halve the memory traffic of each step. With fp32, only a 16-bit checkpoint is compressed.
    has_16_bit_weights = next(spec.module.parameters()).element_size() == 2
    compress_to_fp16 = device_config.precision != "fp32" or has_16_bit_weights
    spec.module.float()
    if device_config.precision == "int8":
        spec.quantize()
    model = _convert_to_openvino(spec)
    try:
        openvino.save_model(model, graph_path, compress_to_fp16=compress_to_fp16)
    except RuntimeError as error:  # OpenVINO reports neither the file nor errno.
        free_megabytes = shutil.disk_usage(graph_path.parent).free / 1e6
        reason = " ".join(str(error).split())
        raise CutlineError(
            f"{graph_path}: the write failed ({reason}), and the disk has {free_megabytes:,.0f} MB free. "
            "Free some space, or set CUTLINE_CACHE to a directory on another disk."
        ) from error


def _compile_graph(graph_path: Path, device_config: DeviceConfig) -> None:
    """Replace the .xml and .bin files with a compiled .blob, which loads about one second faster."""
    core = openvino.Core()
    blob = core.compile_model(graph_path, "CPU", get_cpu_settings(device_config)).export_model()
    try:
        core.import_model(blob, "CPU", get_cpu_settings(device_config))
    except RuntimeError:  # On Arm, OpenVINO cannot import a blob with a KV cache. The .xml file is kept.
        return
    write_atomically(graph_path.with_suffix(".blob"), blob.getvalue())
    graph_path.unlink()
    graph_path.with_suffix(".bin").unlink()


@torch.no_grad()
def _convert_to_openvino(spec: ModuleSpec) -> openvino.Model:
    input_specs = spec.inputs + spec.kv_cache
    example_inputs = tuple(input_spec.create_zeros(dynamic_size=2) for input_spec in input_specs)
    # torch.export converts several times more slowly, and fails on fake quantization in the language model.
    traced = torch.jit.trace(spec.module, example_inputs, check_trace=False)  # type: ignore[no-untyped-call]
    shapes = [input_spec.shape for input_spec in input_specs]
    model = openvino.convert_model(traced, example_input=example_inputs, input=shapes)
    if spec.kv_cache:
        _make_kv_cache_stateful(model, spec)
    return model


def _make_kv_cache_stateful(model: openvino.Model, spec: ModuleSpec) -> None:
    """Turn the KV cache into OpenVINO state, which grows in place and reorders beams without a copy."""
    parameters = model.get_parameters()
    beam_indices = parameters[len(spec.inputs) - 1]
    input_output_pairs = list(zip(parameters[len(spec.inputs) :], model.get_results()[1:], strict=True))
    pass_manager = openvino.passes.Manager()
    pass_manager.register_pass(openvino.passes.MakeStateful(input_output_pairs))
    pass_manager.run_passes(model)

    # The initial value of each state is an empty tensor (batch, heads, 0, head_dim).
    ops = openvino.opset13
    _, head_count, _, head_dim = spec.kv_cache[0].shape
    empty_shape = ops.concat([ops.shape_of(beam_indices), ops.constant([head_count, 0, head_dim])], 0)
    empty_cache = ops.broadcast(np.float32(0), empty_shape)
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            node.set_arguments([empty_cache])
    model.validate_nodes_and_infer_types()


def main() -> None:
    builder, model_directory, precision, output_directory = sys.argv[1:]
    try:
        device_config = select_device_config("cpu", precision)
        export_model(builder, Path(model_directory), device_config, Path(output_directory))
    except (CutlineError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
