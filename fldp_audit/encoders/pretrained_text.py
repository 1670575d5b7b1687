"""Text through a pretrained network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.encoders import model_files
from fldp_audit.encoders.network import Network, loading
from fldp_audit.encoders.rows import in_batches, unit_rows

_MOST_TOKENS = 256
_MOST_CHARACTERS = 40 * _MOST_TOKENS  # far more than those tokens cover, and quick to tokenise
# As long as a text gets, with characters that no vocabulary has.
_SAMPLE = "\U000f0000 \u0f3a " + "a sample " * _MOST_TOKENS


class PretrainedText:
    """The network sees one text at a time and without padding, so nothing can pass between records."""

    def __init__(self, name: str) -> None:
        folder = model_files.folder_of(
            name, model_files.SETTINGS + model_files.WEIGHTS + model_files.TOKENIZER
        )
        with loading(name, "text"):
            from transformers import AutoTokenizer

            self._network = Network(name, folder, "text")
            model = self._network.model
            tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, config=model.config, trust_remote_code=False, local_files_only=True
            )
            tokens = set(tokenizer.get_vocab().values())
            # Without its files, transformers makes a tokenizer that knows no word.
            if tokens <= set(tokenizer.all_special_ids) or max(tokens) >= model.config.vocab_size:
                raise Refusal(f"The encoder {name} has no tokenizer that fits its weights.")
            # Some models keep two positions for themselves.
            positions = getattr(model.config, "max_position_embeddings", np.inf) - 2
            self._tokenizer = tokenizer.backend_tokenizer
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(
                min(_MOST_TOKENS, tokenizer.model_max_length, positions)
            )
            self.width = self._network.tried_width(lambda: self._features(self._tokens(_SAMPLE)))
        self.identity = self._network.identity("text-1", self._tokenizer.to_str())

    def _tokens(self, text: str) -> list[int]:
        encodable = text.strip()[:_MOST_CHARACTERS].encode(errors="replace").decode()
        return list(self._tokenizer.encode(encodable).ids) if encodable else []

    def _features(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor([tokens])
        output = self._network.model(
            input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True
        )
        last: Tensor = output.last_hidden_state
        return last.mean(1)

    def __call__(self, inputs: Sequence[str], progress: Progress = quiet) -> NDArray[np.float32]:
        def encode(record: slice) -> NDArray[np.float32]:
            if not (tokens := self._tokens(inputs[record.start])):
                return np.zeros((1, self.width), np.float32)
            return unit_rows(self._features(tokens).numpy())

        return in_batches(encode, (len(inputs), self.width), 1, "Encoding text", progress)
