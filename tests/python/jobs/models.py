"""Decodes with and trains a small Llama in four parallel ways, on two ranks, and saves the results.

usage: models.py BACKEND FOLDER
"""

import copy
import sys

import torch
import torch.distributed as dist
from pulling import through_a_pull
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

backend, folder = sys.argv[1:]
dist.init_process_group(backend)
RANK = dist.get_rank()
PROMPT = torch.tensor([[1, 5, 9, 2]])
whole = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
split = AutoModelForCausalLM.from_pretrained(f"{folder}/model", distributed_config=DistributedConfig(tp_size=2))
mesh = init_device_mesh("cpu", (2,))


def tensor_parallel():
    done = split.generate(PROMPT, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return [done.sequences, *done.logits]


@torch.inference_mode()
def pipeline():
    stage = copy.deepcopy(whole)
    stage.model.layers = stage.model.layers[RANK : RANK + 1]
    if RANK == 0:
        stage.model.norm = torch.nn.Identity()
    tokens = PROMPT
    for _ in range(8):
        token = torch.zeros(1, 1, dtype=torch.long)
        if RANK == 0:
            dist.send(stage.model(tokens, use_cache=False).last_hidden_state, 1)
        else:
            dist.recv(hidden := torch.empty(1, tokens.shape[1], stage.config.hidden_size), 0)
            token = stage(inputs_embeds=hidden, use_cache=False).logits[:, -1:].argmax(-1)
        dist.broadcast(token, 1)
        tokens = torch.cat([tokens, token], 1)
    return tokens


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        batch = torch.randint(0, 64, (2, 8), generator=torch.Generator().manual_seed(10 * step + RANK))
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.detach() for each in model.parameters()]


def ddp():
    return train(DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=0.05))


def fsdp():
    model = copy.deepcopy(whole)
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    return [each.full_tensor() for each in train(model)]


jobs = [tensor_parallel, pipeline, ddp, fsdp]
results = {job.__name__: through_a_pull(job, cable=number % 2) for number, job in enumerate(jobs)}
assert results["pipeline"].equal(results["tensor_parallel"][0])
torch.save(results, f"{folder}/{backend}-{RANK}.pt")
dist.destroy_process_group()
