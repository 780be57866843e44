"""Says what a model is from its small files, with no weights read and no torch imported."""

from __future__ import annotations

import enum
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corkserve.configuration.bundled import served_bundle
from corkserve.exceptions import ConfigurationError, MissingDependencyException

_PACKAGES = ("torch", "transformers", "sentence_transformers", "huggingface_hub")
_MODULES = "modules.json"  # The pipeline of a model that sentence-transformers saved.


class Kind(enum.Enum):
    """What a model does."""

    EMBEDDER = "an embedding model"
    RERANKER = "a reranker"
    LANGUAGE_MODEL = "a causal language model"


@dataclass(frozen=True)
class Checkpoint:
    """A model on the Hub or in a folder, and how to load it."""

    name: str
    revision: str | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False

    def check(self) -> None:
        """Raises if the model needs a package or trust that it does not have."""
        for package in _PACKAGES:
            if importlib.util.find_spec(package) is None:
                raise MissingDependencyException(
                    f"Serving {self.name} needs {package}. Install corkserve with its extra "
                    "`huggingface`."
                )
        types = [each.get("type", "") for each in self._read(_MODULES) or ()]
        is_foreign = not all(each.startswith("sentence_transformers.") for each in types)
        if is_foreign and not self.trust_remote_code:
            raise self.needs_trust()

    def tag(self) -> str | None:
        """Its name and its commit, once it is downloaded. Only a bundle's folder has one."""
        from huggingface_hub import try_to_load_from_cache

        if (folder := Path(self.name)).is_dir():
            names = {at: key.rpartition("@")[0] for key, at in served_bundle().commits.items()}
            return f"{names[folder.name]}:{folder.name}" if folder.name in names else None
        config = try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        return f"{self.name}:{Path(config).parent.name}" if isinstance(config, str) else None

    def needs_trust(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self.name} needs Python code from its own repository, which corkserve does not run "
            "unasked. If you trust that code, subclass a service of corkserve.huggingface and "
            "set `trust_remote_code = True`."
        )

    def kind(self) -> Kind:
        if self._read(_MODULES):
            saved = self._read("config_sentence_transformers.json") or {}
            architecture = saved.get("model_type", "SentenceTransformer")
            if architecture in ("SentenceTransformer", "CrossEncoder"):
                return Kind.RERANKER if architecture == "CrossEncoder" else Kind.EMBEDDER
            raise self._unsupported(architecture)
        config = self._read("config.json")
        if config is None:
            raise ConfigurationError(
                f"Found no config.json for {self.name}. Check the name. A folder must hold what "
                "`save_pretrained` writes, and a model that is not cached needs the network."
            )
        architecture = (config.get("architectures") or [""])[0]
        if not config.get("is_encoder_decoder"):
            if architecture.endswith(("ForCausalLM", "LMHeadModel")):
                return Kind.LANGUAGE_MODEL
            if architecture.endswith("ForSequenceClassification"):
                if len(config.get("id2label", ())) == 1:  # More labels make it a classifier.
                    return Kind.RERANKER
            elif architecture.endswith(("Model", "ForMaskedLM")) and "vocab_size" in config:
                return Kind.EMBEDDER
        raise self._unsupported(architecture)

    def _unsupported(self, architecture: str) -> ConfigurationError:
        return ConfigurationError(
            f"The architecture of {self.name}, {architecture or 'which is not named'}, cannot be "
            "served with no code. That takes an embedding model, a reranker with one label or a "
            "causal language model. For any other, write a service that loads it."
        )

    def _read(self, file_name: str) -> Any:
        path = self._find(file_name)
        try:
            return path and json.loads(path.read_bytes())
        except ValueError as error:
            raise ConfigurationError(f"{path} is not valid JSON: {error}") from None

    def _find(self, file_name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        folder = Path(self.name)
        if folder.is_dir():
            return folder / file_name if (folder / file_name).is_file() else None
        if self.name.startswith((".", "/")):
            raise ConfigurationError(f"There is no folder {folder.absolute()}.")
        try:
            return Path(hf_hub_download(self.name, file_name, revision=self.revision))
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ConfigurationError(
                f"{self.name} is neither a folder nor a model that the Hub gives out. Check the "
                f"name, and set HF_TOKEN if it is private or gated. {str(error).splitlines()[0]}"
            ) from None
