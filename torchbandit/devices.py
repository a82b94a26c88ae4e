"""Where a batch runs."""

import torch

# From about this many problems a GPU is quicker than a CPU, in spite of its launches.
LEAST_CUDA_PROBLEMS = 16


def choose_device(device: str | torch.device | None, problems: int) -> torch.device:
    if device is None:
        device = "cuda" if problems >= LEAST_CUDA_PROBLEMS and torch.cuda.is_available() else "cpu"
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no {device}: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
