"""The pretrained default model, SmolVLM, with its soft prompt and style adapters."""
