"""The supervisor's part of a rollout: it starts the canary's workers, and stops one set."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import json
import pickle
import time
from collections.abc import Mapping, Sequence

from corkserve.configuration.environment import PINS_VARIABLE, ROLLOUT_VARIABLE
from corkserve.exceptions import CorkserveException
from corkserve.observability.logs import log
from corkserve.runners import pin_files
from corkserve.runners.processes.plan import ProcessPlan
from corkserve.runners.processes.run_folder import RunFolder
from corkserve.runners.processes.supervised_process import SupervisedProcess, start_all, within
from corkserve.runners.revisions.keeper import RevisionKeeper
from corkserve.runners.revisions.messages import DRAINED, Channel
from corkserve.runners.revisions.server import ChannelServer
from corkserve.runners.rollouts.messages import (
    SOCKET,
    Command,
    Promote,
    Revision,
    RollBack,
    Rollout,
    SetShare,
    Sockets,
    Start,
)

_WATCH_S = 0.25


class RolloutManager(ChannelServer):
    """Carries out the commands in `messages`, one at a time."""

    def __init__(
        self,
        keeper: RevisionKeeper,
        folder: RunFolder,
        workers: Sequence[SupervisedProcess],
        dependencies: Mapping[str, Sequence[str]],
    ) -> None:
        """`dependencies` has each runner before those that it calls."""
        super().__init__(folder, SOCKET)
        self._keeper, self._dependencies = keeper, dependencies
        self._first_plans = [each.plan for each in workers]
        # These two have a worker in the place of each of those plans.
        self._stable = dict(enumerate(workers))
        self._canary: dict[int, SupervisedProcess] = {}
        self._on_second_set: set[str] = set()  # The runners whose stable workers are that.
        self._rollout: Rollout | None = None
        self._lock = asyncio.Lock()

    async def _answer(self, channel: Channel) -> None:
        try:
            channel.send(await self._carry_out(await channel.receive()))
        except CorkserveException as error:
            channel.send(error)

    async def _carry_out(self, command: Command) -> Rollout:
        async with self._lock:
            rollout = self._rollout
            if isinstance(command, Start):
                return await self._start(command)
            if rollout is None or not rollout.is_under_way or rollout.number != command.number:
                raise _conflict(f"Rollout {command.number} has ended.")
            if isinstance(command, SetShare):
                log.info(
                    "Rollout %d: the canary's share is %g%%.", rollout.number, 100 * command.share
                )
                asked = rollout.asked._replace(share=command.share)
                return await self._publish(dataclasses.replace(rollout, asked=asked))
            if isinstance(command, Promote):
                return await self._promote(rollout)
            return await self._roll_back(rollout, command)

    async def _start(self, asked: Start) -> Rollout:
        if (last := self._rollout) is not None and last.is_under_way:
            raise _conflict(f"Rollout {last.number} is under way. Promote it or roll it back.")
        number = 1 if last is None else last.number + 1
        old_versions = self._versions_in_place_of(asked.versions)
        runners = self._runners_that_need(asked.versions)
        plans = {
            place: _for_rollout(first, number)
            for place, first in enumerate(self._first_plans)
            if _runner_of(first) in runners
        }
        sockets = _sockets_of({at: each.plan for at, each in self._stable.items()} | plans)
        for place, plan in plans.items():
            is_second = _runner_of(plan) not in self._on_second_set
            plan.env[ROLLOUT_VARIABLE] = json.dumps([number, is_second, sockets])
            _pin(plan, {**_pins_of(self._stable[place].plan), **asked.versions})
        self._canary = {place: self._keeper.add(plan) for place, plan in plans.items()}
        rollout = Rollout(
            number, asked, old_versions, sockets, last.dropped if last else frozenset()
        )
        log.info("Rollout %d: loading %s in %s.", number, _tags(asked.versions), ", ".join(runners))
        self._watching = self._spawn(self._watch(rollout, list(self._canary.values())))
        return await self._publish(rollout)

    def _versions_in_place_of(self, versions: Mapping[str, str]) -> dict[str, str]:
        if not all(each.has_started for each in self._stable.values()):
            raise _conflict("The server is still starting. Try again once it is ready.")
        served = {name: at for each in self._stable.values() for name, at in each.report.items()}
        for name, version in versions.items():
            if name not in served:
                others = f" They do so for {_tags(served)}." if served else ""
                raise _conflict(
                    f"A rollout changes what `latest` means, and no worker asks for {name}:latest "
                    f"as it starts.{others}"
                )
            if served[name] == version:
                raise _conflict(f"{name}:{version} is being served. Name another version.")
        return {name: served[name] for name in versions}

    def _runners_that_need(self, models: Mapping[str, str]) -> list[str]:
        """Those that use one of the models, and all that call those, directly or not."""
        found = {
            _runner_of(each.plan) for each in self._stable.values() if each.report.keys() & models
        }
        for runner, called in reversed([*self._dependencies.items()]):
            if found.intersection(called):
                found.add(runner)
        return [runner for runner in self._dependencies if runner in found]

    async def _watch(self, rollout: Rollout, workers: list[SupervisedProcess]) -> None:
        """Start the canary, and roll it back if it cannot load, at first or after a crash."""
        number, timeout_s = rollout.number, rollout.asked.load_timeout_s
        failure = RollBack(number, f"It did not load in {timeout_s:g} s.")
        loading = asyncio.ensure_future(start_all(workers))
        try:
            if await within(timeout_s, loading):
                loading.result()
                async with self._lock:
                    assert self._rollout is not None
                    await self._publish(dataclasses.replace(self._rollout, state="serving"))
                    share = 100 * self._rollout.asked.share
                    log.info("Rollout %d: the canary gets %g%% of the requests.", number, share)
                await _wait_until_one_stays_down(workers, timeout_s)
        except CorkserveException as error:
            failure = RollBack(number, "It failed to load.", str(error))
        self._spawn(self._give_up(failure))  # That ends this task.

    async def _give_up(self, failure: RollBack) -> None:
        with contextlib.suppress(CorkserveException):  # Another command has come first.
            await self._carry_out(failure)

    async def _promote(self, rollout: Rollout) -> Rollout:
        if rollout.state != "serving" or not all(w.is_serving for w in self._canary.values()):
            raise _conflict("A worker of the canary is loading. Try again once it is ready.")
        replaced = [self._stable[place] for place in self._canary]
        for worker in replaced:  # One may crash, and be needed again, before it has drained.
            _pin(worker.plan, rollout.old_versions)
        with contextlib.suppress(OSError):  # Only API servers need it. Workers have their own.
            pin_files.replace(self._folder.path, rollout.asked.versions)
        self._stable |= self._canary
        self._on_second_set ^= {_runner_of(each.plan) for each in replaced}
        log.info("Rollout %d: %s is promoted.", rollout.number, _tags(rollout.asked.versions))
        return await self._end(dataclasses.replace(rollout, state="promoted"), replaced)

    async def _roll_back(self, rollout: Rollout, why: RollBack) -> Rollout:
        text = f"{why.reason}\n{why.detail}".rstrip()
        tags = _tags(rollout.asked.versions)
        log.warning("Rollout %d: %s is rolled back. %s", rollout.number, tags, text)
        log.warning("A restart loads the newest saved version, even one that was rolled back.")
        ended = dataclasses.replace(
            rollout, state="rolled back", reason=why.reason, detail=why.detail
        )
        return await self._end(ended, list(self._canary.values()))

    async def _end(self, rollout: Rollout, dropped: list[SupervisedProcess]) -> Rollout:
        async def retire(revision: int) -> None:
            await self._keeper.wait_until_all_have(DRAINED, revision)
            for _, group in itertools.groupby(dropped, lambda each: each.plan.stop_rank):
                await self._keeper.retire(list(group))
            log.info("Rollout %d: the workers that it dropped have ended.", rollout.number)

        self._watching.cancel()
        self._canary = {}
        for worker in dropped:
            worker.is_dropped = True
        versions = rollout.old_versions if rollout.state == "promoted" else rollout.asked.versions
        tags = rollout.dropped.union(pin_files.as_tags(versions))
        rollout = dataclasses.replace(rollout, dropped=tags)
        await self._publish(rollout)
        self._spawn(retire(self._revision_number))
        return rollout

    async def _publish(self, rollout: Rollout) -> Rollout:
        self._rollout = rollout
        plans = {place: each.plan for place, each in self._stable.items()}
        numbers = {_runner_of(each): int(each.labels.get("rollout", 0)) for each in plans.values()}
        revision = Revision(_sockets_of(plans), rollout, numbers)
        self._revision_number = await self._keeper.switch_to(pickle.dumps(revision))
        return rollout


async def _wait_until_one_stays_down(workers: list[SupervisedProcess], timeout_s: float) -> None:
    """Raises if one cannot start again."""
    up_s = dict.fromkeys(workers, time.monotonic())
    while time.monotonic() - min(up_s.values()) < timeout_s + _WATCH_S:
        await asyncio.sleep(_WATCH_S)
        for worker in workers:
            if worker.is_serving:
                up_s[worker] = time.monotonic()
            elif worker.restart_failure is not None:
                raise worker.restart_failure


def _for_rollout(first: ProcessPlan, number: int) -> ProcessPlan:
    assert first.socket_path is not None
    return dataclasses.replace(
        first,
        name=f"{first.name}@{number}",
        env=dict(first.env),
        socket_path=f"{first.socket_path.removesuffix('.sock')}.{number}.sock",
        labels={**first.labels, "rollout": str(number)},
    )


def _runner_of(plan: ProcessPlan) -> str:
    return plan.labels["runner_name"]


def _sockets_of(plans: Mapping[int, ProcessPlan]) -> Sockets:
    by_runner = itertools.groupby(plans.values(), _runner_of)
    return {name: tuple(str(each.socket_path) for each in group) for name, group in by_runner}


def _pins_of(plan: ProcessPlan) -> dict[str, str]:
    return dict(json.loads(plan.env.get(PINS_VARIABLE, "{}")))


def _pin(plan: ProcessPlan, versions: Mapping[str, str]) -> None:
    plan.env[PINS_VARIABLE] = json.dumps({**_pins_of(plan), **versions})


def _tags(versions: Mapping[str, str]) -> str:
    return ", ".join(pin_files.as_tags(versions))


def _conflict(text: str) -> CorkserveException:
    return CorkserveException(text, error_code=409)
