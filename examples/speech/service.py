"""Speech to text with Whisper. A request joins the running batch at its next step.

The first start downloads the model from Hugging Face.

    curl 127.0.0.1:3000/transcribe -F audio=@speech.wav
"""

import asyncio
import wave
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

import corkserve
from corkserve.exceptions import InvalidArgument

MODEL = "openai/whisper-tiny"
SLOTS = 8
RATE_HZ, MOST_SECONDS = 16_000, 30  # What the model hears at once.


@corkserve.service
class Transcriber(corkserve.ServiceBase):
    def __init__(self) -> None:
        from slotted_whisper import SlottedWhisper  # Here, so that only the workers load torch.

        self.model = SlottedWhisper(MODEL, SLOTS)

    @corkserve.api(max_sequences=SLOTS)
    async def transcribe(self, audio: Path) -> AsyncIterator[str]:
        """The words in a WAV file of up to 30 seconds, as they are recognised."""
        slot = corkserve.sequence_slot()
        samples = await asyncio.to_thread(read_wav, audio)
        [token] = await self.to_async.listen([(slot, samples)])
        tokens, sent = [], 0
        while token != self.model.end_token:
            tokens.append(token)
            # A character can take several tokens, and is held back until it is whole.
            text = self.model.text_of(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
            [token] = await self.to_async.decode([(slot, token)])

    # The encoder is slow, and no other step runs meanwhile. So its batches are small.
    @corkserve.api(batchable=True, private=True, max_batch_size=2)
    def listen(self, rows: list[tuple[int, np.ndarray]]) -> list[int]:
        """Puts each recording in its slot, and returns its first token."""
        return self.model.listen(*zip(*rows, strict=True))

    @corkserve.api(batchable=True, private=True)
    def decode(self, rows: list[tuple[int, int]]) -> list[int]:
        """Each slot's next token, given its last."""
        return self.model.decode(*zip(*rows, strict=True))


def read_wav(path: Path) -> np.ndarray:
    """One channel at the model's rate, from -1 to 1."""
    from scipy.signal import resample_poly

    try:
        with wave.open(str(path)) as file:
            channels, width, rate_hz, *_ = file.getparams()
            if width != 2 or not 4_000 <= rate_hz <= 192_000:
                raise wave.Error(f"it has {8 * width} bits at {rate_hz} Hz")
            data = file.readframes(MOST_SECONDS * rate_hz + 1)
    except (wave.Error, EOFError) as error:
        raise InvalidArgument(f"`audio` must be a 16-bit WAV file: {error}") from None
    frames = len(data) // (2 * channels)
    if not 0 < frames <= MOST_SECONDS * rate_hz:
        raise InvalidArgument(f"`audio` must hold some sound, and at most {MOST_SECONDS} seconds.")
    samples = np.frombuffer(data, "<i2", frames * channels).reshape(frames, channels)
    return resample_poly(samples.mean(axis=1) / 2**15, RATE_HZ, rate_hz).astype(np.float32)
