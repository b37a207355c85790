"""One rank of a PyTorch job. Rank 0 prints its times as JSON.

usage: torch_trial.py BACKEND all-reduce BYTES SECONDS
       torch_trial.py BACKEND decode FOLDER TOKENS

The backend "nothing" returns at once, which shows what PyTorch itself takes.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist


class Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Nothing(dist.ProcessGroup):
    done = Done()

    def allreduce(self, *arguments: Any, **keywords: Any) -> dist.Work:
        return self.done


def all_reduce(size: int, seconds: float) -> dict[str, float]:
    data = torch.zeros(size // 4)

    def time_calls(count: int) -> list[float]:
        times = []
        for _ in range(count):
            start = time.perf_counter()
            dist.all_reduce(data)
            times.append(time.perf_counter() - start)
        return times

    count = 1
    for share in (0.01, 0.2, 1):
        estimate = torch.tensor(statistics.mean(time_calls(count)))
        dist.all_reduce(estimate, dist.ReduceOp.MAX)
        count = max(2, int(share * seconds / estimate))
    times = time_calls(count)
    data.fill_(dist.get_rank() + 1)
    dist.all_reduce(data)
    if dist.get_backend() != "nothing" and not data.eq(3).all():
        raise RuntimeError("a wrong sum")
    return {"calls": count, "mean_seconds": statistics.mean(times), "median_seconds": statistics.median(times)}


def decode(folder: str, tokens: int) -> dict[str, float]:
    """A Llama of 8 layers of width 512, with random weights, split over the ranks."""
    from transformers import AutoModelForCausalLM, LlamaConfig
    from transformers.distributed import DistributedConfig

    models: Any = AutoModelForCausalLM
    shape: Any = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
    torch.manual_seed(0)
    models.from_config(LlamaConfig(**shape)).save_pretrained(folder)  # Only rank 0 writes.
    dist.barrier()
    model = models.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=dist.get_world_size()))
    prompt = torch.tensor([[1, 5, 9, 2]])
    model.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)
    start = time.perf_counter()
    model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    return {"tokens_per_second": tokens / (time.perf_counter() - start)}


def main(backend: str, work: str, first: str, second: str) -> None:
    nothing: Any = Nothing
    dist.Backend.register_backend("nothing", lambda _, rank, size, __: nothing(rank, size), devices="cpu")
    dist.init_process_group(backend)
    report = decode(first, int(second)) if work == "decode" else all_reduce(int(first), float(second))
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
