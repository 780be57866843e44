"""The configuration file that tuning writes, for its own trials and at the end.

Users keep it, so it is an ordinary configuration file with a `version`. It sets its keys for one
named method, which beats code. It takes the place of the `BENTOML_CONFIG` in force, so it starts
as a copy of that file's values, with any `${NAME}` still unexpanded.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from corkserve.configuration.environment import variable_name
from corkserve.configuration.parsing import Unquoted, flatten, read_yaml_file
from corkserve.configuration.resolve import resolve
from corkserve.exceptions import ConfigurationError
from corkserve.tuning.tune.target import TuneTarget

VERSION = 1
_SECTIONS = ("services", "runners", "runner")


@dataclass(frozen=True)
class Choice:
    """The settings that tuning decides. The fields are keys of `corkserve tune --json`."""

    workers: int
    max_batch_size: int
    max_latency_ms: float
    buckets: tuple[int, ...] = ()
    strategy: str = "adaptive"
    strategy_options: Mapping[str, Any] = field(default_factory=dict)


class _Dumper(yaml.SafeDumper):
    """Writes text that was unquoted as it was, and lists on one line."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, Unquoted):
            tag = self.resolve(yaml.ScalarNode, data, (True, False))
            return yaml.ScalarNode(tag, str(data))
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        return super().represent_data(data)


def render(target: TuneTarget, choice: Choice, comments: Sequence[str] = (), **more: Any) -> str:
    """`more` holds further batching keys."""
    batching = {
        "enabled": True,
        "max_batch_size": choice.max_batch_size,
        "max_latency_ms": float(ms) if (ms := choice.max_latency_ms) % 1 else int(ms),
        "buckets": list(choice.buckets) or None,
        "strategy": choice.strategy,
        **more,
    }
    if choice.strategy_options:
        batching["strategy_options"] = dict(choice.strategy_options)
    own = target.worker_settings(choice.workers)
    replaced = {*batching, "strategy_options", "target_latency_ms"}
    tree = _inherited(target, set(own), replaced)
    section = _below(tree, "services" if target.runner.kind == "service" else "runners")
    section = _below(section, target.runner.name)
    section.update(own)
    _below(section, "methods", target.method, "batching").update(batching)
    head = "".join(f"# {' '.join(line.split())}\n" for line in comments)
    return head + yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def environment(file: Path) -> dict[str, str]:
    return {**os.environ, "CORKSERVE_CONFIG": str(file)}


def check_in_force(target: TuneTarget, choice: Choice, file: Path) -> None:
    """Raises if something that ranks above a file, such as a variable, undoes a tuned setting."""
    values = resolve(target.application.declared(), environ=environment(file)).values
    prefix = f"{target.runner.kind}s.{target.runner.name}."
    keys = ("enabled", "max_batch_size", "max_latency_ms", "buckets", "strategy")
    ours = [f"methods.{target.method}.batching.{key}" for key in keys]
    for key in (*target.worker_settings(choice.workers), *ours):
        source = values[prefix + key].source
        if not source.startswith(str(file)) and source != "default":
            raise ConfigurationError(
                f"{source} sets {prefix}{key}, which would beat the tuned file. Remove that."
            )


def _inherited(target: TuneTarget, runner_keys: set[str], method_keys: set[str]) -> dict[str, Any]:
    """The present file, without the keys that the tuned ones would repeat."""
    tree: dict[str, Any] = {"version": VERSION}
    if (name := variable_name("CONFIG")) is None:
        return tree
    for entry in flatten(read_yaml_file(os.environ[name], name), name):
        section, *rest = entry.path
        if section in _SECTIONS and rest and rest[0].lower() == target.runner.name.lower():
            keys = [part for part in rest[1:] if part != "batching"]
            if keys[:2] == ["methods", target.method]:
                if method_keys.intersection(keys[2:3]):
                    continue
            elif runner_keys.intersection(keys[:1]):
                continue
        if section != "version":
            _below(tree, *entry.path[:-1])[entry.path[-1]] = entry.value
    return tree


def _below(tree: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    return tree
