"""Compare `cutline caption` with transformers, as subprocesses on the same images.

    python benchmarks/captioning.py COCO [folder] [single] [few] [large] [memory] [choices] [llama]

COCO contains val/, unlabelled/ and captions_val.json. Run it on an idle machine. `llama` has the
requirements of llama_baseline.py. With `--trained MODEL`, `folder` also times that model.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import median

from caption_quality import format_quality, read_references
from PIL import Image
from timing import CUTLINE_COMMAND, TimedRun, time_command

from cutline.models.pretrained.smolvlm import BRIEF_OPTIONS
from cutline.text.sentences import find_sentence_ends

CAPTION_COMMAND = [*CUTLINE_COMMAND, "caption", "--format", "jsonl"]
BASELINE_COMMAND = [sys.executable, str(Path(__file__).with_name("caption_baseline.py"))]
TUNED_BASELINE_COMMAND = [*BASELINE_COMMAND, "tuned", BRIEF_OPTIONS.prompt]
SHIPPED_BASELINE_COMMAND = [*BASELINE_COMMAND, "shipped", BRIEF_OPTIONS.prompt]
LLAMA_COMMAND = [sys.executable, str(Path(__file__).with_name("llama_baseline.py"))]
OPTION_VARIANTS = ["--precision fp32", "--best"]


def get_first_sentence(text):
    return text[: next(iter(find_sentence_ends(text)), None)]


@cache
def time_default_options(coco) -> TimedRun:
    return time_command(CAPTION_COMMAND, sorted(coco.glob("val/*.jpg")))


def benchmark_directory(coco, trained_model):
    files = sorted(coco.glob("val/*.jpg"))
    references = read_references(coco / "captions_val.json")
    run = time_default_options(coco)
    tuned_run = time_command(TUNED_BASELINE_COMMAND, files)
    shipped_run = time_command(SHIPPED_BASELINE_COMMAND, files[:2])
    baseline_captions = {name: get_first_sentence(text) for name, text in tuned_run.captions.items()}
    print(f"cutline: {run}, {format_quality(run.captions, references)}")
    baseline_quality = format_quality(baseline_captions, references, run.captions)
    print(f"tuned baseline: {tuned_run}, its first sentence: {baseline_quality}")
    print(f"baseline as shipped: {shipped_run}")
    print(
        f"{run.throughput / tuned_run.throughput:.2f}x tuned, "
        f"{run.throughput / shipped_run.throughput:.0f}x as shipped"
    )
    if trained_model:
        command = [*CAPTION_COMMAND, "--model", trained_model]
        time_command(command, files[:1])  # Compile.
        trained_run = time_command(command, files)
        print(f"trained model: {trained_run}, {trained_run.throughput / tuned_run.throughput:.1f}x tuned")


def benchmark_single_image(coco):
    file = min(coco.glob("val/*.jpg"))
    commands = [[*CAPTION_COMMAND, file], [*TUNED_BASELINE_COMMAND, file], [*CUTLINE_COMMAND, "--help"]]
    rounds = [[time_command(command).seconds for command in commands] for _ in range(5)]
    seconds, baseline_seconds, help_seconds = map(median, zip(*rounds, strict=True))
    speedup = baseline_seconds / seconds
    print(f"one image: cutline {seconds:.2f} s, tuned baseline {baseline_seconds:.2f} s, {speedup:.2f}x")
    print(f"--help: {help_seconds:.2f} s")


def benchmark_small_set(coco):
    """Measure only speed, on 16 images, for a CPU on which `benchmark_directory` would take hours."""
    files = sorted(coco.glob("unlabelled/*.jpg"))[:16]
    fp32_command = [*CAPTION_COMMAND, "--precision", "fp32"]
    commands = {"cutline": CAPTION_COMMAND, "in fp32": fp32_command, "tuned baseline": TUNED_BASELINE_COMMAND}
    time_command(fp32_command, files[:1])  # Compile.
    for _ in range(3):
        for name, command in commands.items():
            print(f"{name}: {time_command(command, files)}", flush=True)


def benchmark_large_images(coco):
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = [Path(temporary_directory, f"{index}.jpg") for index in range(24)]
        for source, file in zip(sorted(coco.glob("unlabelled/*.jpg")), files, strict=False):
            Image.open(source).convert("RGB").resize((6000, 4000)).save(file, quality=92)
        run = time_command(CAPTION_COMMAND, files)
        baseline_run = time_command(TUNED_BASELINE_COMMAND, files)
    speedup = run.throughput / baseline_run.throughput
    print(f"24-megapixel JPEGs: cutline {run}; tuned baseline {baseline_run}; {speedup:.2f}x")


def benchmark_memory(coco):
    files = sorted(coco.glob("unlabelled/*.jpg"))
    for image_count in (100, 1000):
        print(f"cutline: {time_command(CAPTION_COMMAND, files[:image_count])}")


def benchmark_options(coco):
    files = sorted(coco.glob("val/*.jpg"))
    references = read_references(coco / "captions_val.json")
    default_run = time_default_options(coco)
    print(f"default: {default_run}, {format_quality(default_run.captions, references)}", flush=True)
    for flags in OPTION_VARIANTS:
        command = [*CAPTION_COMMAND, *flags.split()]
        time_command(command, files[:1])  # Compile.
        run = time_command(command, files)
        print(f"{flags}: {run}, {format_quality(run.captions, references, default_run.captions)}", flush=True)


def benchmark_llama_cpp(coco):
    files = sorted(coco.glob("val/*.jpg"))[:8]
    with tempfile.TemporaryDirectory() as model_directory:
        for quantization in ("Q8_0", "F32"):
            time_command([*LLAMA_COMMAND, "convert", model_directory, quantization])
            run = time_command([*LLAMA_COMMAND, "caption", model_directory, BRIEF_OPTIONS.prompt], files)
            print(f"llama.cpp, {quantization}: {run}", flush=True)
    print(f"cutline: {time_command(CAPTION_COMMAND, files)}")


BENCHMARKS = {
    "folder": benchmark_directory,
    "single": benchmark_single_image,
    "few": benchmark_small_set,
    "large": benchmark_large_images,
    "memory": benchmark_memory,
    "choices": benchmark_options,
    "llama": benchmark_llama_cpp,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("benchmarks", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--trained", help="a model directory that `folder` also times")
    arguments = parser.parse_args()

    benchmarks = BENCHMARKS | {"folder": partial(benchmark_directory, trained_model=arguments.trained)}
    sample = Path(__file__).parents[1] / "samples/cat.jpg"
    subprocess.run([*CAPTION_COMMAND, sample], check=True, stdout=subprocess.DEVNULL)  # Download and compile.
    for name in arguments.benchmarks or benchmarks:
        benchmarks[name](arguments.coco)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
