"""The names of BentoML's features that corkserve lacks. Each can be imported, but not called."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

from corkserve.configuration.conventions import conventions
from corkserve.configuration.environment import server_folder
from corkserve.exceptions import UnsupportedFeature

_ADVICE = {
    "use corkserve.bentos": ("Bento", "delete", "export_bento", "get", "import_bento", "list"),
    "run `corkserve containerize`": ("container", "containerize"),
    "move a bundle with `corkserve export` and `corkserve import`": ("pull", "push"),
    "it needs BentoCloud": (
        *("ApiToken", "ApiTokenAPI", "BentoCloudClient", "api_token", "cloud", "deployment"),
    ),
    "name a configuration file in BENTOML_CONFIG": ("load_config", "save_config"),
    "corkserve chooses how to send each value": ("set_serialization_strategy",),
    "run `corkserve serve --ray`": ("ray",),
    "serve the model repository itself, with `corkserve serve`": ("triton",),
    "call the service with a client": ("batch",),
    "use corkserve.serve()": ("GrpcServer", "HTTPServer", "Server", "server"),
    "place workers with the `resources` and `workers_per_resource` settings": (
        *("Resource", "Strategy"),
    ),
    "load the model with its own library, in __init__": (
        *("detectron", "diffusers", "diffusers_simple", "easyocr", "fastai", "flax"),
        *("pytorch_lightning", "tensorflow", "unsloth"),
    ),
}


class Unsupported:
    """Stands for a BentoML feature, and raises with advice when it is called or subclassed."""

    def __init__(self, name: str, advice: str) -> None:
        self._name = name
        self._advice = advice

    def __getattr__(self, name: str) -> Unsupported:
        if name.startswith("_"):
            raise AttributeError(name)
        return Unsupported(f"{self._name}.{name}", self._advice)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedFeature(f"BentoML's {self._name} is not supported: {self._advice}.")

    __mro_entries__ = __call__  # As a base class.


def stand_in(name: str) -> Unsupported | None:
    return next((Unsupported(name, why) for why, names in _ADVICE.items() if name in names), None)


def importing() -> contextlib.AbstractContextManager[None]:
    """For imports that only a server needs, so that a bundle can be built without them."""
    is_hidden = conventions().hides_import_errors and server_folder() is None
    return contextlib.suppress(ImportError) if is_hidden else contextlib.nullcontext()
