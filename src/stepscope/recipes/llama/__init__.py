"""Llama pretraining on FSDP2: `python -m stepscope.recipes.llama --help`."""
