"""A baseline for captioning.py: the same model in llama.cpp's server, with one tile and 8 parallel slots.

python benchmarks/llama_baseline.py convert DIRECTORY Q8_0|F16|F32    needs the gguf package
python benchmarks/llama_baseline.py caption DIRECTORY PROMPT IMAGE...    needs llama-server; prints JSON lines
"""

import base64
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

SLOT_COUNT = 8


def convert_to_gguf(model_directory, quantization_name):
    import gguf
    from safetensors.torch import load_file

    from cutline.models.pretrained.smolvlm import DEFAULT_MODEL
    from cutline.storage.hub import read_json_config, resolve_model_directory

    source = resolve_model_directory(DEFAULT_MODEL)
    config = read_json_config(source / "config.json")
    weights = load_file(source / "model.safetensors")
    text_config = config["text_config"]
    vision_config = config["vision_config"]
    model_directory.mkdir(exist_ok=True)

    def write_tensors(writer, architecture, tensors):
        name_map = gguf.get_tensor_name_map(architecture, text_config["num_hidden_layers"])
        for name, tensor in tensors.items():
            is_quantized = tensor.ndim == 2 and "position" not in name
            dtype = gguf.GGMLQuantizationType[quantization_name if is_quantized else "F32"]
            array = gguf.quantize(tensor.float().numpy(), dtype)
            writer.add_tensor(name_map.get_name(name, (".weight", ".bias")), array, raw_dtype=dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()

    language = gguf.GGUFWriter(model_directory / "language.gguf", "llama")
    language.add_context_length(text_config["max_position_embeddings"])
    language.add_embedding_length(text_config["hidden_size"])
    language.add_feed_forward_length(text_config["intermediate_size"])
    language.add_block_count(text_config["num_hidden_layers"])
    language.add_head_count(text_config["num_attention_heads"])
    language.add_head_count_kv(text_config["num_key_value_heads"])
    language.add_layer_norm_rms_eps(text_config["rms_norm_eps"])
    language.add_rope_freq_base(text_config["rope_theta"])
    tokenizer = read_json_config(source / "tokenizer.json")
    added_token_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    token_ids = tokenizer["model"]["vocab"] | added_token_ids
    tokens = sorted(token_ids, key=token_ids.get)
    language.add_tokenizer_model("gpt2")
    language.add_tokenizer_pre("smollm")
    language.add_token_list(tokens)
    language.add_token_types(
        [gguf.TokenType["CONTROL" if token in added_token_ids else "NORMAL"] for token in tokens]
    )
    language.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    language.add_eos_token_id(added_token_ids["<end_of_utterance>"])
    language.add_add_bos_token(False)
    language_weights = {
        name.replace("text_model.", ""): tensor
        for name, tensor in weights.items()
        if re.search("text_model|lm_head", name)
    }
    # llama.cpp's RoPE rotates adjacent dimensions, whereas transformers pairs the two halves of a head.
    for name in filter(re.compile("[qk]_proj").search, language_weights):
        halves = language_weights[name].unflatten(0, (-1, 2, text_config["head_dim"] // 2))
        language_weights[name] = halves.transpose(1, 2).flatten(0, 2)
    write_tensors(language, gguf.MODEL_ARCH.LLAMA, language_weights)

    tower = gguf.GGUFWriter(model_directory / "vision.gguf", "clip")
    tower.add_clip_has_vision_encoder(True)
    tower.add_clip_projector_type("idefics3")
    tower.add_vision_image_size(vision_config["image_size"])
    tower.add_vision_preproc_image_size(0)  # Any other size would add tiles.
    tower.add_vision_patch_size(vision_config["patch_size"])
    tower.add_vision_embedding_length(vision_config["hidden_size"])
    tower.add_vision_feed_forward_length(4 * vision_config["hidden_size"])
    tower.add_vision_block_count(12)
    tower.add_vision_head_count(vision_config["num_attention_heads"])
    tower.add_vision_attention_layernorm_eps(1e-6)
    tower.add_vision_use_gelu(True)
    tower.add_vision_projection_dim(text_config["hidden_size"])
    tower.add_vision_projector_scale_factor(config["scale_factor"])
    tower.add_vision_image_mean([0.5] * 3)
    tower.add_vision_image_std([0.5] * 3)
    vision_weights = {name: tensor for name, tensor in weights.items() if re.search("vision|connector", name)}
    write_tensors(tower, gguf.MODEL_ARCH.MMPROJ, vision_weights)


def caption_files(model_directory, prompt, *files):
    command = [
        "llama-server",
        "-m",
        model_directory / "language.gguf",
        "--mmproj",
        model_directory / "vision.gguf",
    ]
    thread_count = len(os.sched_getaffinity(0))
    command += ["--port", "0", "-np", str(SLOT_COUNT), "-c", str(512 * SLOT_COUNT), "-t", str(thread_count)]
    environment = os.environ | {"LLAMA_MEDIA_MARKER": "<__media__>"}

    def request_caption(file):
        chat_prompt = {
            "prompt_string": f"<|im_start|>User:<__media__>{prompt}<end_of_utterance>\nAssistant:",
            "multimodal_data": [base64.b64encode(Path(file).read_bytes()).decode()],
        }
        response = client.post("/completion", json={"prompt": chat_prompt, "n_predict": 24, "temperature": 0})
        return {"file": file, "caption": response.raise_for_status().json()["content"].strip()}

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            matches = (re.search(r"listening on (http://\S+)", line) for line in server.stderr)
            url = next(filter(None, matches))[1]
            pool = ThreadPoolExecutor(SLOT_COUNT + 1)
            pool.submit(server.stderr.read)  # Drain the log, or the server would block on a full pipe.
            with httpx2.Client(base_url=url, timeout=600, trust_env=False) as client:
                print(*map(json.dumps, pool.map(request_caption, files)), sep="\n")
        finally:
            server.terminate()


if __name__ == "__main__":
    {"convert": convert_to_gguf, "caption": caption_files}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
