"""The entry points: `simulate` and `compare`."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from torchbandit.envs.base import Env
from torchbandit.executors import as_executor
from torchbandit.files import FilePath
from torchbandit.gp.model import GP
from torchbandit.policies.base import Policy
from torchbandit.study import memory
from torchbandit.study.gather import Gatherer, extended_edges
from torchbandit.study.results import Key, Study
from torchbandit.study.run import EnvInfo, Run
from torchbandit.study.settings import Settings
from torchbandit.study.shard import Job, Shard
from torchbandit.study.workers import inspect_pool, run_here, run_on
from torchbandit.tensors import as_count, own_mode

if TYPE_CHECKING:
    from torchbandit.study.store import Store


def simulate(
    env: Env,
    policy: Policy,
    problems: int | None = 64,
    rounds: int = 100,
    model: GP | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    **options: Any,
) -> Run:
    """Play `policy` on many independent problems. It takes all the options of `compare`."""
    if not isinstance(env, Env):
        raise TypeError(f"env must be a tb.Env, not {env!r}; tb.compare takes several")
    options |= {"model": model, "device": device, "seed": seed}
    return compare(env, {"policy": policy}, problems, rounds, **options)["policy"]


def compare(
    env: Env | Mapping[str, Env],
    policies: Mapping[str, Policy | tuple[Policy, GP]],
    problems: int | None = 64,
    rounds: int = 100,
    *,
    model: GP | Mapping[str, GP] | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    repeats: bool = True,
    batch: int = 1,
    delay: int = 0,
    every: int = 1,
    actions: bool = True,
    recommend: bool = True,
    out: FilePath | None = None,
    executor: Any = None,
    shard_size: int | None = None,
    progress: bool | None = None,
) -> Study:
    """Play each policy on the same problems, with the same noise.

    Args:
        env: An environment, or several by name.
        policies: By name. A pair `(policy, model)` has a model of its own.
        problems: How many independent problems each policy plays on each environment. None
            is one, and its runs have no axis of problems.
        rounds: Evaluations in a problem, the initial design included.
        model: By default `tb.GP()`. A dict gives one for each environment.
        device: By default CUDA, where there is one and enough problems to fill it.
        repeats: Whether an action may be played twice.
        batch: How many actions are chosen before any of their rewards arrives.
        delay: How many more rounds pass before those rewards arrive.
        every: Keep every k-th round and the last. Totals and bests still count every round.
        actions: Whether to keep each round's action and context.
        recommend: Whether to end by scoring the action with the highest posterior mean.
        out: A folder for finished shards. Running again does only what is missing there.
        executor: A `concurrent.futures.Executor` or a Dask client, to play the shards.
        shard_size: Problems played at once. By default it suits the device and its free memory.
        progress: Whether to show a bar. By default, on a terminal.
    """
    batched = problems is not None
    problems = as_count(problems, "problems") if batched else 1
    shard_size = None if shard_size is None else as_count(shard_size, "shard_size")
    settings = Settings(rounds, seed, repeats, batch, delay, every, actions, recommend)
    jobs = _jobs(env, policies, model, settings)
    store = None
    if out is not None:
        from torchbandit.study.store import Store

        store = Store(out)
        if device is None and store.manifest.get("device") == "cpu":
            device = "cpu"
    if executor is None:
        machine = memory.inspect_machine(device, problems)
    else:
        machine, executor = inspect_pool(executor, device, problems), as_executor(executor)
    sizes = {
        key: memory.shard_size(job, machine, problems, shard_size) for key, job in jobs.items()
    }
    memory.check_results_fit(list(jobs.values()), problems)

    with own_mode(), ExitStack() as stack:
        if store is None:
            edges = {key: extended_edges([0], sizes[key], problems) for key in jobs}
            layouts = {key: [range(*pair) for pair in pairwise(edges[key])] for key in jobs}
        else:
            stack.enter_context(store.locked())
            store.plan(jobs, sizes, problems, machine.device)
            layouts = {
                key: [part for part in store.layout(key) if part.start < problems] for key in jobs
            }
        gatherers = {key: Gatherer(layouts[key], problems) for key in jobs}
        tasks = []
        # Low problem numbers first, so that an unfinished study already compares every policy.
        parts = ((key, part) for key in jobs for part in layouts[key])
        for key, part in sorted(parts, key=lambda task: task[1].start):
            if store is not None and store.has(key, part):
                gatherers[key].add(store.read(key, part))
            else:
                tasks.append((key, part))

        total = settings.rounds * sum(len(part) for _, part in tasks)
        bar = stack.enter_context(_bar(total, progress))
        where = str(device or machine.device)
        if executor is None:
            shards = run_here(jobs, tasks, where, bar.update)
        else:
            shards = run_on(executor, jobs, tasks, where, bar.update)
        stack.enter_context(closing(shards))
        _collect(shards, gatherers, store)
        env_infos = {name: EnvInfo.of(job.env) for (name, _), job in jobs.items()}
        runs = {key: gatherers[key].run(settings, env_infos[key[0]]) for key in jobs}
    return Study(runs, dict.fromkeys(jobs, problems), batched)


def _collect(
    shards: Iterator[tuple[Key, Shard]], gatherers: dict[Key, Gatherer], store: "Store | None"
) -> None:
    """Each shard is copied and saved while the next one plays."""

    def keep(key: Key, shard: Shard) -> None:
        if store is not None:
            store.write(key, shard)
        gatherers[key].add(shard)

    keeping: Future | None = None
    with ThreadPoolExecutor(1) as background:
        for key, shard in shards:
            if keeping is not None:
                keeping.result()
            keeping = background.submit(keep, key, shard)
    if keeping is not None:
        keeping.result()


def _bar(total: int, progress: bool | None) -> tqdm:
    return tqdm(
        total=total,
        unit=" decisions",
        unit_scale=True,
        smoothing=0,
        disable=None if progress is None else not (progress and total),
        delay=0 if progress else 1,
    )


def _jobs(env: Any, policies: Any, model: Any, settings: Settings) -> dict[Key, Job]:
    envs = {type(env).__name__: env} if isinstance(env, Env) else env
    for role, named, example in (
        ("env", envs, 'a tb.Env, or a dict such as {"branin": tb.envs.Branin()}'),
        ("policies", policies, 'a dict such as {"ucb": tb.UCB()}'),
    ):
        if not isinstance(named, Mapping) or not named:
            raise TypeError(f"{role} must be {example}, not {named!r}")
        for name in (name for name in named if not isinstance(name, str) or not name):
            raise TypeError(f"names in {role} must be text and not empty, but one is {name!r}")
    if not isinstance(model, Mapping):
        model = dict.fromkeys(envs, GP() if model is None else model)
    if model.keys() != envs.keys():
        raise ValueError(f"model has entries for {list(model)}, but needs them for {list(envs)}")
    jobs = {}
    for name, each in envs.items():
        if not isinstance(each, Env):
            raise TypeError(f"the environment {name!r} must be a tb.Env, not {each!r}")
        for label, entry in policies.items():
            policy, own = entry if isinstance(entry, tuple) else (entry, model[name])
            jobs[name, label] = Job(each, policy, own, settings)
    return jobs
