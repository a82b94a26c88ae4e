"""Opens the file from which `minimize` resumes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchbandit.files import FilePath, drafts_of, located
from torchbandit.live.bandit import Bandit


@contextmanager
def resumed(fresh: Bandit, checkpoint: FilePath) -> Iterator[Bandit]:
    """The checkpoint's bandit, which no other run can have meanwhile. A dead run holds no lock."""
    from filelock import FileLock, Timeout

    path = located(checkpoint)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise RuntimeError(
            f"another run is using the checkpoint {checkpoint}; wait for it, or name another file"
        ) from None
    with lock:
        bandit = fresh
        if path.exists():
            bandit = Bandit.load(
                path,
                space=fresh.space,
                policy=fresh.policy,
                model=fresh.gp,
                design=fresh.design,
                device=fresh.device,
            )
            for name in ("minimize", "seed", "problems"):
                if getattr(bandit, name) != getattr(fresh, name):
                    raise ValueError(
                        f"the checkpoint {checkpoint} is of a run with {name}="
                        f"{getattr(bandit, name)}, not {getattr(fresh, name)}; name another file"
                    )
            bandit.repeats = fresh.repeats
        for draft in drafts_of(path):
            draft.unlink()
        # A folder that cannot be written should show before the first trial, not after it.
        bandit.save(path)
        yield bandit
