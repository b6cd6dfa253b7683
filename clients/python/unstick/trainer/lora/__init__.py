"""PEFT's LoRA, served as an adapter or merged into its base."""
