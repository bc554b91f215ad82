"""What the plugins for vLLM and SGLang share. Nothing here imports an engine."""
