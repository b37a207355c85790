"""Makes the backend "usbrdma" known to PyTorch, which calls `register` in every `import torch`.

A fault here would break that import. So this stands outside the package, whose extension is loaded
only when a process group is made.
"""

from typing import Any


def _create(options: Any, backend_options: object) -> object:
    from usbrdma.torch import create_process_group

    return create_process_group(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("usbrdma", _create, extended_api=True, devices=["cpu", "cuda"])
