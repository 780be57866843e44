"""Sentence embeddings. The first start downloads the model from Hugging Face."""

import numpy as np

import corkserve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256


@corkserve.service
class Embedder:
    def __init__(self) -> None:
        # Here, so that only the workers spend time and memory on these.
        import torch
        from transformers import AutoModel, AutoTokenizer

        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).to(device).eval().requires_grad_(False)

    # The tokenizer pads a batch to its longest text. corkserve learns that this costs time, and
    # then puts texts of similar length together.
    @corkserve.api(batchable=True, max_batch_size=32, warmup={"texts": ["Hello."]})
    def embed(self, texts: list[str]) -> np.ndarray:
        """One unit vector of 384 numbers for each text."""
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        ).to(self.model.device)
        states = self.model(**tokens).last_hidden_state
        is_real = tokens["attention_mask"].unsqueeze(-1)
        means = (states * is_real).sum(dim=1) / is_real.sum(dim=1)
        return (means / means.norm(dim=1, keepdim=True)).cpu().numpy()
