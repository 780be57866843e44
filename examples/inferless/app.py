"""Text generation, written for Inferless. The first start downloads the model from Hugging Face."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
DEFAULT_NEW_TOKENS, MOST_NEW_TOKENS, MOST_PROMPT_TOKENS = 16, 128, 512


class InferlessPythonModel:
    def initialize(self):
        # On the left, so that every prompt ends where its continuation begins.
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).eval()

    def infer(self, inputs):
        prompts = [item["prompt"] or self.tokenizer.bos_token for item in inputs]
        wanted = [item.get("max_new_tokens", DEFAULT_NEW_TOKENS) for item in inputs]
        counts = [min(max(count, 1), MOST_NEW_TOKENS) for count in wanted]
        tokens = self.tokenizer(
            prompts,
            padding=True,
            truncation=True,
            max_length=MOST_PROMPT_TOKENS,
            return_tensors="pt",
        ).to(self.model.device)
        sequences = self.model.generate(
            **tokens,
            max_new_tokens=max(counts),
            do_sample=False,
            pad_token_id=self.tokenizer.eos_token_id,
        )
        continuations = sequences[:, tokens["input_ids"].shape[1] :]
        return [
            {"generated_text": self.tokenizer.decode(row[:count], skip_special_tokens=True)}
            for row, count in zip(continuations, counts, strict=True)
        ]

    def finalize(self):
        self.model = None
