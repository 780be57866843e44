"""A recurrent model, whose tensors are (time, batch, features). Its weights are random."""

from typing import Annotated

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import corkserve
from corkserve.validators import DType, Shape

FEATURES, STATE = 8, 32
Sequences = Annotated[torch.Tensor, Shape((-1, -1, FEATURES)), DType("float32")]


@corkserve.service
class Recurrent:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.gru = torch.nn.GRU(FEATURES, STATE).eval().requires_grad_(False)

    # Shorter sequences are padded along time, and their results are trimmed again. This model
    # reads forwards only, so padding at the end changes nothing before it.
    @corkserve.api(batchable=True, batch_dim=1, pad_value=0, trim_dim=0)
    def states(self, sequences: Sequences) -> torch.Tensor:
        """The state after each step: (time, batch, 32)."""
        return self.gru(sequences)[0]

    # Here the result has its rows first, and the model has to know where each sequence ends.
    @corkserve.api(batchable=True, batch_dim=(1, 0), pad_value=0)
    def encode(self, sequences: Sequences, lengths: corkserve.Lengths) -> torch.Tensor:
        """The state after the last step: (batch, 32)."""
        return self.gru(pack_padded_sequence(sequences, lengths, enforce_sorted=False))[1][0]
