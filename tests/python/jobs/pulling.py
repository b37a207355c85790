"""Repeats some work while a cable is pulled."""

import os
import subprocess
import time

import torch
import torch.distributed as dist


def _state(cable):
    return next(lane.state for lane in dist.group.WORLD.group.peer(1).lanes if lane.name == f"tcp:cable{cable}")


def through_a_pull(work, cable=0):
    """Returns what `work` does, which must be the same each time. Without test hosts it runs once."""
    first = work()
    if "CABLES" not in os.environ:
        return first
    command = [os.environ["CABLES"], "py"]
    is_first_rank = dist.get_rank() == 0
    if is_first_rank:
        deadline = time.monotonic() + 30
        while _state(cable) != "up":
            assert time.monotonic() < deadline, "the cable has not come back"
            time.sleep(0.01)
        pull = subprocess.Popen([*command, "pull", str(cable)])
    is_down = torch.tensor(False)
    while not is_down:
        torch.testing.assert_close(work(), first, rtol=0, atol=0)
        is_down.fill_(is_first_rank and pull.poll() == 0 and _state(cable) == "down")
        dist.broadcast(is_down, 0)
    if is_first_rank:
        subprocess.run([*command, "plug", str(cable)], check=True)
    return first
