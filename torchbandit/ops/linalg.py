"""Makes torch's linear algebra on CUDA safe to start from several threads."""

import threading
from functools import cache

import torch

_loading = threading.Lock()


def load_linalg(device: torch.device) -> None:
    """Call this before a thread's first factorisation or solve on `device`.

    torch loads its CUDA solvers at the first such call, and a second thread that arrives meanwhile
    fails with "lazy wrapper should be called at most once" (pytorch/pytorch#90613).
    """
    if device.type == "cuda":
        with _loading:
            _factorise_once(device)


@cache
def _factorise_once(device: torch.device) -> None:
    torch.linalg.cholesky_ex(torch.ones(1, 1, dtype=torch.float64, device=device))
