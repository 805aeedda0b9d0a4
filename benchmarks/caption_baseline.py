"""The baseline for captioning.py: the same model in plain transformers.

    python benchmarks/caption_baseline.py tuned|shipped PROMPT IMAGE...

It prints a JSON line for each image. `shipped` uses the model's defaults. `tuned` uses one tile per image,
batches of 8, and bfloat16 where the hardware supports it.
"""

import json
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main(setting, prompt, *files):
    is_tuned = setting == "tuned"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_bf16 = device == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = torch.bfloat16 if is_tuned and has_bf16 else torch.float32
    processor_options = {"do_image_splitting": False, "size": {"longest_edge": 512}} if is_tuned else {}
    batch_size = 8 if is_tuned else 1

    processor = AutoProcessor.from_pretrained(MODEL, **processor_options)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).to(device)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    chat_prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    for start in range(0, len(files), batch_size):
        batch = files[start : start + batch_size]
        images = [[Image.open(file).convert("RGB")] for file in batch]
        inputs = processor(text=[chat_prompt] * len(batch), images=images, return_tensors="pt").to(
            device, dtype
        )
        output_ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        texts = processor.batch_decode(output_ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        for file, text in zip(batch, texts, strict=True):
            print(json.dumps({"file": file, "caption": text.strip()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
