"""Reads the MoE blocks of Hugging Face checkpoints. The entry point is `moefuse.load_block`."""
