"""Decides what a folder may take, so that it never mixes the results of different studies."""

import platform
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import torch

from torchbandit import __version__
from torchbandit.descriptions import describe
from torchbandit.study.checkpoint import TRACED, Checkpoint
from torchbandit.study.gather import extended_edges
from torchbandit.study.identity import differences, is_plain, old_difference
from torchbandit.study.records import PREFIX
from torchbandit.study.replay import Evidence, replay_decisions, replay_environment, survey
from torchbandit.study.run import EnvInfo, is_final, kept_rounds
from torchbandit.study.settings import TIMING
from torchbandit.study.setups import Job, Key
from torchbandit.study.shard import Shard
from torchbandit.study.store import FORMAT, VERSION, Store

# Calls `function(job, argument, device)` where the shards are played.
Replayer = Callable[[Callable[[Job, Any, torch.device], Any], Job, Any], Any]

DECIDING = ("policy", "model", "design", "record")
MOST_SURVEYED = 128


def admit(
    store: Store,
    jobs: dict[Key, Job],
    sizes: dict[Key, int],
    problems: int,
    device: str,
    replay: Replayer,
) -> None:
    """Lay out whatever is new, or refuse and change nothing."""
    settings = asdict(next(iter(jobs.values())).settings)
    common = {name: value for name, value in settings.items() if name not in TIMING}
    rounds = common.pop("rounds")
    _forget_unstarted(store)
    if not store.environments:
        store.manifest = {
            "format": FORMAT,
            "version": VERSION,
            "settings": common,
            "device": device,
        }
        store.manifest |= {"versions": _versions(), "environments": {}}
    for name, value in common.items():
        if (stored := store.manifest["settings"][name]) != value:
            raise _refusal(store, f"it has {name}={stored}, not {value}")
    envs = {name: job.env for (name, _), job in jobs.items()}
    if store.environments and store.environments.keys().isdisjoint(envs):
        raise _refusal(store, f"its environments are {list(store.environments)}, not {list(envs)}")

    started, env_infos = store.keys, {name: EnvInfo.of(env) for name, env in envs.items()}
    for key, job in jobs.items():
        _enter(store, key, job, env_infos[key[0]])
        entry = store.entry(key)
        entry["edges"] = extended_edges(entry["edges"], sizes[key], problems)
    parts = [(key, part) for key in jobs for part in store.layout(key) if part.start < problems]
    missing = [store.horizons(*own) for own in parts if rounds not in store.horizons(*own)]
    if (longest := max((horizons[-1] for horizons in missing if horizons), default=0)) > rounds:
        raise _refusal(store, f"it has rounds={longest}, not {rounds}")
    if (foreign := _foreign(store, device)) and missing:
        raise _refusal(store, foreign)

    on = {name: job for (name, _), job in jobs.items()}
    for name, job in on.items():
        _check_environment(store, [key for key in started if key[0] == name], job, replay)
    for key in (key for key in jobs if key in started):
        job = replace(jobs[key], total=max(problems, store.layout(key)[-1].stop))
        _check_decisions(store, key, job, replay, foreign)
    if not missing:
        return
    store.write_plan(env_infos, {name: env.space for name, env in envs.items()})
    for name in envs.keys() - {name for name, _ in started}:
        if on[name].has_code("environment"):
            count = min(max(problems * rounds // TRACED, TRACED), MOST_SURVEYED)
            Checkpoint(1, {}, replay(survey, on[name], count)).write(store.survey_path(name))


def new_rounds(store: Store, key: Key, shard: Shard) -> Shard:
    """The part of a shard that the folder lacks. What it has must have come out the same again."""
    horizons = store.horizons(key, shard.problems)
    if not horizons or shard.after:
        return shard
    old = store.read(key, shard.problems, horizons[-1])
    count = horizons[-1] // store.manifest["settings"]["every"]
    data = dict(shard.data)
    for name in (name for name in old.data if not is_final(name)):
        before, now = old.data[name][:, :count].double(), data[name][:, :count].double()
        # Records affect nothing else, and the replay has checked those that can be.
        if not name.startswith(PREFIX) and not torch.allclose(before, now, 1e-9, 0, equal_nan=True):
            raise _refusal(
                store,
                f"{key[1]!r} had to be played from round 1, and its {name} came out differently",
            )
        data[name] = data[name][:, count:]
    seconds = max(shard.seconds - old.seconds, 0)
    return shard._replace(data=data, seconds=seconds, after=horizons[-1])


def _forget_unstarted(store: Store) -> None:
    """A run that failed before its first shard may be mended and tried again."""
    for key in store.keys:
        if not any(store.horizons(key, part) for part in store.layout(key)):
            policies = store.environments[key[0]]["policies"]
            del policies[key[1]]
            if not policies:
                del store.environments[key[0]]


def _enter(store: Store, key: Key, job: Job, env_info: EnvInfo) -> None:
    """Add a job's descriptions to the manifest, or compare them with those that are there."""
    name, policy = key
    facts = env_info._asdict()
    facts |= {"finite": facts.pop("features") is not None, "policies": {}}
    facts["outcomes"] = describe(env_info.outcomes and env_info.outcomes.goals)
    environment = store.environments.setdefault(name, facts)
    timing = {option: getattr(job.settings, option) for option in TIMING}
    entry = environment["policies"].setdefault(policy, {"edges": [0], **timing})
    for option, value in timing.items():
        if (stored := getattr(store.settings(key, 1), option)) != value:
            raise _refusal(store, f"{policy!r} has {option}={stored}, not {value}")
    for role, description in job.descriptions.items():
        own = environment if role == "environment" else entry
        if store.manifest["version"] > 1:
            found = next(differences(own.setdefault(role, description), description, role), None)
        elif "policy" in entry:
            found = _in_format_1(role, own.get(role), job)
        else:
            found = None  # It has no shards, and will be refused for that.
        if found:
            raise _refusal(store, f"for {name if role == 'environment' else policy!r}, {found}")


def _in_format_1(role: str, stored: dict[str, str] | None, job: Job) -> str | None:
    """Format 1 has only a `repr`, and that of the environment, the policy and the model."""
    if stored is None:
        given = job.design if role == "design" else job.record
        return f"it has no {role}=" if given else None
    if role == "environment" and job.env.duration != 1:
        return "it has no duration="
    return old_difference(stored["description"], job.parts[role], role)


def _foreign(store: Store, device: str) -> str | None:
    """Why shards that were played here would not match those in the folder."""
    if (stored := store.manifest["device"]) != device:
        return f"it has device={stored!r}, not {device!r}"
    stored = store.manifest["versions"]["torchbandit"]
    if stored != __version__ or store.manifest["version"] != VERSION:
        return f"it was begun with torchbandit {stored}, whose results may differ"
    return None


def _check_environment(store: Store, keys: list[Key], job: Job, replay: Replayer) -> None:
    """`keys` are all runs that have played it, even those that are left out this time."""
    if not keys or (store.manifest["version"] > 1 and not job.has_code("environment")):
        return
    label = f"the environment {keys[0][0]!r}"
    found = [_surveyed(store, keys[0][0])]
    found += [_traced(store, key) or _from_results(store, key) for key in keys]
    findings = [replay(replay_environment, job, evidence) for evidence in found if evidence]
    for finding in (finding for finding in findings if finding.difference):
        raise _refusal(store, f"{label} has changed, since {finding.difference}")
    if not findings:
        _warn(store, label, "it kept no actions to replay")
    elif any(finding.random for finding in findings):
        _warn(store, label, "it draws random numbers of its own, so only averages were compared")


def _check_decisions(
    store: Store, key: Key, job: Job, replay: Replayer, foreign: str | None
) -> None:
    label = f"the policy, model, design or records of {key[1]!r}"
    if store.manifest["version"] == 1:
        if not all(is_plain(job.descriptions[role]) for role in ("policy", "model")):
            _warn(store, f"the functions and modules of {key[1]!r}", "format 1 kept no trace")
    elif job.has_code(*DECIDING):
        if (evidence := _traced(store, key)) is None:
            _warn(store, label, "the files with its trace are gone")
        elif difference := replay(replay_decisions, job, evidence).difference:
            if foreign:
                _warn(store, label, f"{difference}, which may be because {foreign}")
                return
            raise _refusal(
                store,
                f"{label} changed, since {difference}. Code that draws from a global random "
                "generator looks so too, and so may other hardware or libraries",
            )


def _first_finished(store: Store, key: Key) -> list[range]:
    """Those that have gone the furthest come first."""
    finished = [part for part in store.layout(key) if store.horizons(key, part)]
    return sorted(finished, key=lambda part: -store.horizons(key, part)[-1])


def _surveyed(store: Store, name: str) -> Evidence | None:
    if (stored := Checkpoint.read(store.survey_path(name))) is None:
        return None
    return Evidence(range(stored.trace["x"].shape[1]), stored.trace, [1], {})


def _traced(store: Store, key: Key) -> Evidence | None:
    for part in _first_finished(store, key):
        if (checkpoint := store.checkpoint(key, part)) is not None and checkpoint.trace:
            data, few = (
                store.read(key, part, checkpoint.rounds).data,
                checkpoint.trace["x"].shape[1],
            )
            names = (
                name
                for name in data
                if name.startswith((PREFIX, "recommended_x", "recommended_arm"))
            )
            results = {name: data[name][:few].numpy() for name in names}
            return Evidence(part, checkpoint.trace, list(range(1, checkpoint.rounds + 1)), results)
    return None


def _from_results(store: Store, key: Key) -> Evidence | None:
    """Without a trace, the kept rounds can still vouch for the environment."""
    part = _first_finished(store, key)[0]
    settings = store.settings(key, store.horizons(key, part)[-1])
    data, rounds = store.read(key, part, settings.rounds).data, kept_rounds(settings).tolist()
    if not settings.actions:
        last = {name: own for name, own in data.items() if name.startswith("recommended_")}
        data = {name.removeprefix("recommended_"): own.unsqueeze(1) for name, own in last.items()}
        rounds = [settings.rounds + 1]
    trace = {name: own[:TRACED].transpose(0, 1) for name, own in data.items() if not is_final(name)}
    if store.env_info(key[0]).outcomes is not None:
        # These may depend on earlier rounds. The columns of each outcome say all.
        trace = {name: own for name, own in trace.items() if name not in ("regret", "value")}
    if (features := store.env_info(key[0]).features) is not None and "arm" in trace:
        trace["x"] = features[trace["arm"]]
    arrays = {name: values.numpy() for name, values in trace.items()}
    return Evidence(part, arrays, rounds, {}) if "x" in trace else None


def _warn(store: Store, label: str, reason: str) -> None:
    warnings.warn(
        f"{store.path} cannot show that nothing changed in {label}: {reason}", stacklevel=5
    )


def _refusal(store: Store, reason: str) -> ValueError:
    return ValueError(
        f"{store.path} holds a study with different settings: {reason}. Nothing was changed; use "
        "those settings or another folder, or read this one with tb.load_study"
    )


def _versions() -> dict[str, Any]:
    packages = {name: version(name) for name in ("torch", "gpytorch", "botorch")}
    return {"python": platform.python_version(), "torchbandit": __version__, **packages}
