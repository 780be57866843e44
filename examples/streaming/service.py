"""Text generation that streams, with concurrent prompts in one batch.

The first start downloads the model from Hugging Face.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import pydantic

import corkserve

MODEL = "distilbert/distilgpt2"
MOST_PROMPT_TOKENS, MOST_NEW_TOKENS = 768, 256  # Together, the model's 1,024 positions.


class Prompt(pydantic.BaseModel):
    text: str
    max_new_tokens: int = pydantic.Field(32, ge=1, le=MOST_NEW_TOKENS)


@corkserve.service
class Writer(corkserve.ServiceBase):
    def __init__(self) -> None:
        # Here, so that only the workers spend time and memory on these.
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        device = "cuda" if torch.cuda.is_available() else "cpu"
        # Padding goes on the left, so that every row's next token is in the last column.
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            MODEL, padding_side="left", truncation_side="left"
        )
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
        self.model.to(device).eval().requires_grad_(False)

    @corkserve.api
    async def write(
        self, text: str, max_new_tokens: int = pydantic.Field(32, ge=1, le=MOST_NEW_TOKENS)
    ) -> AsyncIterator[str]:
        """Continues one text, as plain text."""
        prompt = Prompt(text=text, max_new_tokens=max_new_tokens)
        async for (piece,) in self.to_async.generate([prompt]):
            yield piece or ""

    # The limit is part of each row, and not an option, so that callers with different limits can
    # share a batch.
    @corkserve.api(batchable=True, max_batch_size=16, length=lambda prompt: len(prompt.text))
    def generate(self, prompts: list[Prompt]) -> Iterator[list[str | None]]:
        """Each item has the next piece of text for each prompt, or null for one that is done."""
        made: list[list[int]] = [[] for _ in prompts]
        sent, is_done = [0] * len(prompts), [False] * len(prompts)
        for tokens in self._greedy_tokens([prompt.text for prompt in prompts]):
            pieces = []
            for row, (prompt, token) in enumerate(zip(prompts, tokens, strict=True)):
                is_done[row] |= token == self.tokenizer.eos_token_id
                is_done[row] |= len(made[row]) == prompt.max_new_tokens
                if is_done[row]:
                    pieces.append(corkserve.END_OF_STREAM)
                    continue
                made[row].append(token)
                # A character can take several tokens, and is held back until it is whole.
                text = self.tokenizer.decode(made[row], clean_up_tokenization_spaces=False)
                text = text.rstrip("\N{REPLACEMENT CHARACTER}")
                pieces.append(text[sent[row] :])
                sent[row] = len(text)
            if all(is_done):
                return
            yield pieces

    def _greedy_tokens(self, texts: list[str]) -> Iterator[list[int]]:
        """The likeliest next token of every text, step after step."""
        import torch

        batch = self.tokenizer(
            [text or self.tokenizer.bos_token for text in texts],
            padding=True,
            truncation=True,
            max_length=MOST_PROMPT_TOKENS,
            return_tensors="pt",
        ).to(self.model.device)
        tokens, mask, cache = batch["input_ids"], batch["attention_mask"], None
        for _ in range(MOST_NEW_TOKENS):
            # A row counts its positions from its first real token, whatever padding it has.
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = self.model(
                tokens,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                logits_to_keep=1,
            )
            # The cache has the keys and values so far, so the next step needs only the new token.
            tokens, cache = output.logits[:, -1:].argmax(dim=-1), output.past_key_values
            mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
            yield tokens[:, 0].tolist()
