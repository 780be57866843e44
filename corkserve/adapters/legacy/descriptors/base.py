"""What every descriptor does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from typing_extensions import Self

from corkserve.exceptions import UnsupportedFeature
from corkserve.framework.codecs import forms, media
from corkserve.framework.codecs.base import Response
from corkserve.framework.codecs.limits import configured_limits
from corkserve.framework.codecs.uploads import Upload

Schema = dict[str, Any]

# Where /docs.json tells a legacy client about an API.
API_TAG, NAME_KEY, SPEC_KEY = "Service APIs", "x-bentoml-name", "x-bentoml-io-descriptor"
SPEC_PREFIX = "bentoml.io."


class IODescriptor(ABC):
    """Reads and writes one kind of body. It raises `ValueError` for a value that does not fit."""

    mime_type = "application/json"
    sample: Any = None

    def __init_subclass__(cls, **_registration: Any) -> None:
        if vars(cls).keys() & {"from_http_request", "to_http_response"}:
            raise UnsupportedFeature(
                f"{cls.__name__} is a custom descriptor, which corkserve cannot run. Use "
                "corkserve.io.File, and convert the bytes in the API function."
            )

    @classmethod
    def from_sample(cls, sample: Any, **options: Any) -> Self:
        """A descriptor for values like `sample`, which is also the example in the API's docs."""
        descriptor = cls(**options)
        descriptor.sample = descriptor._fill_from_sample(sample)
        return descriptor

    def _fill_from_sample(self, sample: Any) -> Any:
        """Fill the options that were not given. Returns the sample as plain data, if it has any."""
        return None

    @abstractmethod
    def _read(self, body: Upload) -> Any: ...

    @abstractmethod
    def _write(self, value: Any, accept: bytes) -> Response: ...

    @abstractmethod
    def _schema(self) -> Schema:
        """Its schema, with BentoML's own types as in `codecs.schemas`."""

    @abstractmethod
    def _spec(self) -> Schema:
        """What a client needs to make its own descriptor, in BentoML's format."""

    def _documented(self) -> Schema:
        return self._schema() | ({} if self.sample is None else {"examples": [self.sample]})

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def spec(kind: str, /, **args: Any) -> Schema:
    return {"id": SPEC_PREFIX + kind, "args": args}


def content_type_of(body: Upload) -> bytes:
    return (body.content_type or "").encode("latin-1")


def form_of(body: Upload) -> forms.Form | None:
    content_type = content_type_of(body)
    if media.media_type(content_type) != media.MULTIPART:
        return None
    return forms.read_multipart(body.data, content_type, configured_limits().max_multipart_parts)


def check_shape(name: str, kind: str, wanted: Sequence[int], found: Sequence[int]) -> None:
    if len(wanted) != len(found) or any(
        w not in (-1, f) for w, f in zip(wanted, found, strict=True)
    ):
        raise ValueError(
            f'{name}: Expecting {kind} of shape "{tuple(wanted)}", '
            f'but "{tuple(found)}" was received.'
        )
