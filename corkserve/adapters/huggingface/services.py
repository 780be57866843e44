"""The services of `corkserve.huggingface`. API servers import this, and so it imports no torch."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from corkserve import openai
from corkserve.adapters.huggingface.checkpoint import Checkpoint
from corkserve.adapters.huggingface.text import Detokenizer, StopFilter
from corkserve.configuration.bundled import served_bundle
from corkserve.configuration.environment import DTYPE_VARIABLE, DTYPES
from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.api import api
from corkserve.framework.services.static_types import ServiceBase
from corkserve.runners import loaded_models

# Every piece of the answer is compared with each, on the thread that all sequences share.
_Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=32)]


class _ModelId:
    """An attribute that is the class's `model_id`, unless a subclass sets it."""

    def __get__(self, instance: Any, owner: type[_Service]) -> str:
        return owner.model_id


class _Service(ServiceBase):
    """What a subclass says about its model."""

    model_id: str = ""  # OWNER/NAME on the Hub, or a folder.
    revision: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    openai_model: Any = _ModelId()

    def _checkpoint(self) -> Checkpoint:
        name = type(self).__name__
        if not self.model_id:
            raise ConfigurationError(f'{name} needs a model. Set `model_id = "OWNER/NAME"` in it.')
        dtype = str(self.dtype or os.environ.get(DTYPE_VARIABLE, "").strip() or "auto")
        dtype = dtype.removeprefix("torch.")
        if dtype not in DTYPES:
            raise ConfigurationError(f"The dtype of {name} is {dtype!r}. Use {', '.join(DTYPES)}.")
        model_id = os.path.expanduser(self.model_id)
        pinned = served_bundle().hub_model(model_id, self.revision)
        checkpoint = Checkpoint(*pinned, dtype, self.trust_remote_code)
        checkpoint.check()
        if checkpoint.name != model_id:  # Its folder in an image, named after its commit.
            loaded_models.add(f"{model_id}:{os.path.basename(checkpoint.name)}")
        return checkpoint


class Embedder(_Service):
    """An embedding model, with its own pooling, normalising and limit on length."""

    def __init__(self) -> None:
        checkpoint = self._checkpoint()
        from corkserve.adapters.huggingface.encoders import EmbeddingModel

        self._model = EmbeddingModel(checkpoint)

    @openai.embeddings
    @api(batchable=True, warmup={"texts": ["A cork floats."]})
    def embed(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """Each text's vector, and how many of its tokens the model read."""
        return self._model.embed(texts)


class Reranker(_Service):
    """A cross-encoder, which reads a query and a document together."""

    def __init__(self) -> None:
        checkpoint = self._checkpoint()
        from corkserve.adapters.huggingface.encoders import RerankingModel

        self._model = RerankingModel(checkpoint)

    @openai.rerank
    @api(
        batchable=True,
        length=lambda pair: len(pair[0]) + len(pair[1]),
        warmup={"pairs": [("What floats?", "A cork floats.")]},
    )
    def score(self, pairs: list[tuple[str, str]]) -> tuple[np.ndarray, list[int]]:
        """Each (query, document) pair's score, and how many of its tokens the model read."""
        return self._model.score(pairs)


class LanguageModel(_Service):
    """A causal language model, whose running sequences share each pass through its weights."""

    context_length: int | None = None  # In tokens, the answer included. None: the model's own.

    def __init__(self) -> None:
        checkpoint = self._checkpoint()
        from corkserve.adapters.huggingface.generation import CausalModel

        self._model = CausalModel(checkpoint, self.context_length)

    @openai.chat
    @openai.completions
    @api(max_sequences=32)
    async def generate(
        self,
        prompt: str | None = None,
        messages: list[dict[str, str]] | None = None,
        max_tokens: Annotated[int, Field(ge=1)] | None = None,
        temperature: Annotated[float, Field(ge=0, le=2)] | None = None,
        top_p: Annotated[float, Field(ge=0, le=1)] | None = None,
        top_k: Annotated[int, Field(ge=-1)] | None = None,
        seed: int | None = None,
        stop: _Stops | None = None,
        repetition_penalty: Annotated[float, Field(gt=0, le=10)] | None = None,
    ) -> AsyncIterator[str]:
        """Continues `prompt`, or answers `messages`, piece by piece."""
        model, prompts = self._model, self._model.prompts
        # A long prompt takes milliseconds, for which the other sequences would wait.
        tokens = await asyncio.to_thread(prompts.encode, prompt, messages, max_tokens)
        max_tokens = max_tokens or prompts.context_length - len(tokens)
        sequence = model.start(
            tokens,
            max_tokens,
            seed,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty and float(repetition_penalty),
        )
        detokenizer = Detokenizer(prompts.decode, continued=tokens if messages is None else ())
        stops = StopFilter(stop or ())
        step = self.to_async.step
        count, has_ended = 0, False
        while count < max_tokens and not (has_ended or stops.has_stopped):
            [token] = await step([sequence])
            if token is not None:
                count += 1
                has_ended = token in model.end_tokens
                if not has_ended and (piece := stops.add(detokenizer.add(token))):
                    yield piece
        if not stops.has_stopped and (piece := stops.add(detokenizer.rest()) + stops.held):
            yield piece
        reason = "stop" if has_ended or stops.has_stopped else "length"
        yield openai.Finish(reason, prompt_tokens=len(tokens), completion_tokens=count)

    @api(batchable=True, private=True)
    def step(self, sequences: list[Any]) -> list[Any]:
        """Reads more of each sequence's prompt, or chooses its next token."""
        return self._model.step(sequences)
