"""A study's folder: a manifest, and a file for each finished shard. See docs/study-folders.md."""

import hashlib
import json
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchbandit import __version__
from torchbandit.files import FilePath, drafts_of, located, write_atomically
from torchbandit.study import parquet
from torchbandit.study.gather import Gatherer, extended_edges
from torchbandit.study.identity import describe, fingerprint
from torchbandit.study.results import Key, Study
from torchbandit.study.run import EnvInfo
from torchbandit.study.settings import Settings
from torchbandit.study.shard import Job, Shard

FORMAT, VERSION = "torchbandit study", 1
MANIFEST = "manifest.json"


def load_study(folder: FilePath) -> Study:
    """The finished shards of a study that was run with `out=`, even while it is still running."""
    store = Store(folder)
    if not store.manifest:
        raise FileNotFoundError(f"{store.path} holds no study: it has no {MANIFEST}")
    runs, planned = {}, {}
    for name, entry in store.environments.items():
        for policy in entry["policies"]:
            key = name, policy
            layout = store.layout(key)
            planned[key] = layout[-1].stop
            if finished := [part for part in layout if store.has(key, part)]:
                gatherer = Gatherer(finished, planned[key])
                for part in finished:
                    gatherer.add(store.read(key, part))
                runs[key] = gatherer.run(store.settings, store.env_info(name))
    return Study(runs, planned)


class Store:
    def __init__(self, folder: FilePath) -> None:
        self.path = located(folder)
        self.manifest = self._read_manifest()

    @property
    def settings(self) -> Settings:
        return Settings(**self.manifest["settings"])

    @property
    def environments(self) -> dict[str, Any]:
        return self.manifest.get("environments", {})

    def layout(self, key: Key) -> list[range]:
        edges = self.environments[key[0]]["policies"][key[1]]["edges"]
        return [range(*pair) for pair in pairwise(edges)]

    def env_info(self, name: str) -> EnvInfo:
        entry = self.environments[name]
        features = parquet.read_features(self._arms_path(name)) if entry["finite"] else None
        return EnvInfo(entry["names"], entry["minimize"], entry["optimum_is_estimate"], features)

    def has(self, key: Key, problems: range) -> bool:
        return self._shard_path(key, problems).exists()

    def read(self, key: Key, problems: range) -> Shard:
        return parquet.read_shard(self._shard_path(key, problems), problems, self.settings)

    def write(self, key: Key, shard: Shard) -> None:
        path = self._shard_path(key, shard.problems)
        for draft in drafts_of(path):
            draft.unlink()
        labels = {"environment": key[0], "policy": key[1]}
        parquet.write_shard(path, shard, self.settings, labels)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One run writes at a time. The system frees the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another run to finish with {self.path}", file=sys.stderr)
            lock.acquire()
        try:
            self.manifest = self._read_manifest()
            yield
        finally:
            lock.release()

    def plan(self, jobs: dict[Key, Job], sizes: dict[Key, int], problems: int, device: str) -> None:
        """Lay out whatever is new, or refuse and change nothing."""
        settings = asdict(next(iter(jobs.values())).settings)
        self._forget_unstarted()
        if not self.environments:
            self.manifest = {
                "format": FORMAT,
                "version": VERSION,
                "settings": settings,
                "device": device,
                "versions": _versions(),
                "environments": {},
            }
        for name, value in settings.items():
            if (stored := self.manifest["settings"][name]) != value:
                raise self._refusal(f"it has {name}={stored}, not {value}")
        envs = {name: job.env for (name, _), job in jobs.items()}
        if self.environments and self.environments.keys().isdisjoint(envs):
            raise self._refusal(f"its environments are {list(self.environments)}, not {list(envs)}")

        env_infos = {name: EnvInfo.of(env) for name, env in envs.items()}
        for name, env in envs.items():
            facts = env_infos[name]._asdict()
            finite = facts.pop("features") is not None
            self.environments.setdefault(name, {**facts, "finite": finite, "policies": {}})
            self._match(self.environments[name], "environment", env, f"the environment {name!r}")
        for (name, policy), job in jobs.items():
            entry = self.environments[name]["policies"].setdefault(policy, {"edges": [0]})
            self._match(entry, "policy", job.policy, f"the policy {policy!r}")
            self._match(entry, "model", job.model, f"the model of {policy!r}")
            entry["edges"] = extended_edges(entry["edges"], sizes[name, policy], problems)

        parts = ((key, part) for key in jobs for part in self.layout(key) if part.start < problems)
        if all(self.has(key, part) for key, part in parts):
            return
        if (stored := self.manifest["device"]) != device:
            raise self._refusal(f"it has device={stored!r}, not {device!r}")
        if (stored := self.manifest["versions"]["torchbandit"]) != __version__:
            raise self._refusal(f"it was begun with torchbandit {stored}, whose results may differ")
        text = json.dumps(self.manifest, indent=1) + "\n"
        write_atomically(self.path / MANIFEST, text.encode())
        for name, env_info in env_infos.items():
            if env_info.features is not None:
                parquet.write_features(self._arms_path(name), env_info.features)

    def _forget_unstarted(self) -> None:
        """A run that failed before its first shard may be mended and tried again."""
        for name, entry in list(self.environments.items()):
            for policy in list(entry["policies"]):
                if not any(self.has((name, policy), part) for part in self.layout((name, policy))):
                    del entry["policies"][policy]
            if not entry["policies"]:
                del self.environments[name]

    def _match(self, entry: dict[str, Any], role: str, value: object, label: str) -> None:
        new = {"description": describe(value), "fingerprint": fingerprint(value)}
        stored = entry.setdefault(role, new)
        if stored["fingerprint"] == new["fingerprint"]:
            return
        if stored["description"] != new["description"]:
            raise self._refusal(f"{label} was {stored['description']}, not {new['description']}")
        changed = [
            f", or it looks so because it was saved with {name} {old}"
            for name, old in self.manifest["versions"].items()
            if _versions().get(name) != old
        ]
        raise self._refusal(f"{label} has other data, parameters or code{''.join(changed[:1])}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.path} holds a study with different settings: {reason}. "
            "Nothing was changed; use those settings or another folder"
        )

    def _read_manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        # The manifest is written first, so looking in this order is safe beside a running study.
        has_shards = (self.path / "shards").exists()
        if not path.exists():
            if has_shards:
                raise ValueError(f"{self.path} has shards but no {MANIFEST}; use another folder")
            return {}
        try:
            manifest = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{path} is not the manifest of a torchbandit study")
        if manifest["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {manifest['version']}, and this torchbandit reads up "
                f"to {VERSION}; upgrade it"
            )
        return manifest

    def _arms_path(self, name: str) -> Path:
        # Parquet readers pass over names that begin with an underscore.
        return self.path / "shards" / file_name(name) / "_arms.parquet"

    def _shard_path(self, key: Key, problems: range) -> Path:
        name = f"{problems.start:09d}-{problems.stop:09d}.parquet"
        return self.path.joinpath("shards", *map(file_name, key), name)


def file_name(name: str) -> str:
    """Safe on any file system, and different for different names."""
    words = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:40]
    return f"{words or 'name'}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "gpytorch", "botorch")}
    return {"python": platform.python_version(), "torchbandit": __version__, **packages}
