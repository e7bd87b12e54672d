"""LoRA adapters: their terms, their settings, and the files of PEFT."""
