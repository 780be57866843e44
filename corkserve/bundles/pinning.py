"""Decides which version of each model a bundle holds."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from corkserve.adapters.names import InvalidName
from corkserve.adapters.store import catalog
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.bundles import hub
from corkserve.bundles.manifest import Models
from corkserve.bundles.needs import ModelNeeds
from corkserve.bundles.settings import ModelEntry
from corkserve.exceptions import NotFound


class Pins:
    """A version that the settings list is what `latest` means to the code."""

    def __init__(self, listed: Sequence[ModelEntry]) -> None:
        self.found: dict[str, Model] = {}
        self.latest: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        models = [self._add(each.tag) for each in listed]
        for entry, model in zip(listed, models, strict=True):
            if entry.alias:
                self.aliases[Tag(entry.alias).name] = str(model.tag)
        for model in sorted(models, key=lambda model: model.creation_time, reverse=True):
            self.latest.setdefault(model.tag.name, str(model.tag.version))

    def with_those_of(self, needs: ModelNeeds) -> Models:
        for tag in needs.required:
            self._add(tag)
        unpinned = list(needs.unpinned)
        for tag, place in needs.mentioned.items():
            try:
                with contextlib.suppress(InvalidName):  # The call was not the store's.
                    self._add(tag)
            except NotFound:  # The service may save it as it starts.
                unpinned.append(
                    f"{place} loads {tag}, which is not saved here and so is not in the bundle."
                )
        hub_models = [hub.pinned(each) for each in needs.hub]
        return Models(sorted(self.found), self.latest, self.aliases, hub_models, unpinned)

    def _add(self, written: str) -> Model:
        tag = Tag.from_str(written)
        is_latest = tag.version in (None, "latest")
        if is_latest and tag.name in self.aliases:
            return self.found[self.aliases[tag.name]]
        if is_latest:
            tag = Tag(tag.name, self.latest.get(tag.name))
        try:
            model = catalog.get(tag)
        except NotFound:
            raise NotFound(
                f"The service needs the model {written}, so save it first, or set CORKSERVE_HOME "
                "to the home that has it."
            ) from None
        if is_latest:
            self.latest[tag.name] = str(model.tag.version)
        return self.found.setdefault(str(model.tag), model)


def unpinned_in_source(needs: ModelNeeds) -> list[str]:
    """For an image that is not a bundle's: each model that two of its pods may differ on."""
    tags = dict.fromkeys([*needs.required, *needs.mentioned])
    names = [tag for tag in tags if tag.partition(":")[2] in ("", "latest")]
    names += [each.model_id for each in needs.hub if len(each.revision) != 40]
    advice = "can change between one pod's start and the next. `corkserve build` pins it."
    return [*(f"{name} {advice}" for name in names), *needs.unpinned]
