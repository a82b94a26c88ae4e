"""Opens the file from which `minimize` resumes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torchbandit.files import FilePath, located
from torchbandit.live.bandit import Bandit
from torchbandit.storage.locks import BusyError, locked


@contextmanager
def resumed(fresh: Bandit, checkpoint: FilePath) -> Iterator[Bandit]:
    """The checkpoint's bandit, which no other run can have meanwhile. A dead run holds no lock."""
    path = located(checkpoint)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, timeout=0))
        except BusyError as error:
            raise RuntimeError(str(error)) from None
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
        # A folder that cannot be written should show before the first trial, not after it.
        bandit.save(path)
        yield bandit
