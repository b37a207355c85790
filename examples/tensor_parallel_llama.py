"""Generates text with a model whose layers are split over the ranks.

usage: torchrun ... tensor_parallel_llama.py MODEL PROMPT
"""

import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

name, prompt = sys.argv[1:]
dist.init_process_group("usbrdma")  # Before transformers does it, and picks Gloo.

split = DistributedConfig(tp_size=dist.get_world_size())
model = AutoModelForCausalLM.from_pretrained(name, distributed_config=split)
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32, do_sample=False)
if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0]))
dist.destroy_process_group()
