"""PyTorch models with a workload's dimensions. On a GPU they train in bfloat16, like storygen-jax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BartConfig, BartForConditionalGeneration

Workload = dict[str, Any]
PAD = 0
BOS = 1
EOS = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pad_sequences(rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
    """Pads `rows` on `side` to a [batch, max_length] tensor on `DEVICE`."""
    tensors = list(map(torch.tensor, rows))
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(DEVICE)


def build_bart(workload: Workload, depth_key: str = "encoder_layers") -> BartForConditionalGeneration:
    """Returns DIRECT's post-norm Transformer for `workload`; `depth_key` selects the encoder depth."""
    model = workload["settings"]["model"]
    layer_options = {
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in (("attention_heads", model["heads"]), ("ffn_dim", model["feed_forward"]))
    }
    config = BartConfig(
        vocab_size=workload["vocabulary"],
        d_model=model["width"],
        encoder_layers=model[depth_key],
        decoder_layers=model["decoder_layers"],
        activation_function="relu",
        dropout=model["dropout"],
        tie_word_embeddings=model["tie_embeddings"],
        pad_token_id=PAD,
        bos_token_id=BOS,
        eos_token_id=EOS,
        decoder_start_token_id=BOS,
        forced_eos_token_id=None,
        **layer_options,
    )
    return BartForConditionalGeneration(config).to(DEVICE)


class AttentionalGru(nn.Module):
    """WriterForcing's baseline. Each encoder layer is a separate module, to avoid packed sequences."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        model = workload["settings"]["model"]
        width = model["width"]
        embedding_size = model["embedding"]
        input_sizes = [embedding_size, *[width] * (model["layers"] - 1)]
        self.embed = nn.Sequential(
            nn.Embedding(workload["vocabulary"], embedding_size), nn.Dropout(model["dropout"])
        )
        self.encoder = nn.ModuleList(nn.GRU(size, width, batch_first=True) for size in input_sizes)
        self.decoder = nn.ModuleList(
            nn.GRUCell(size, width) for size in [embedding_size + width, *input_sizes[1:]]
        )
        self.key = nn.Linear(width, width)
        self.query = nn.Linear(width, width, bias=False)
        self.energy = nn.Linear(width, 1, bias=False)
        self.readout = nn.Linear(2 * width + embedding_size, width)
        self.output = nn.Linear(width, workload["vocabulary"], bias=False)

    def forward(self, context: Tensor, decoder_inputs: Tensor) -> Tensor:
        """Returns the readout input at each position of `decoder_inputs`, given the `context` tokens."""
        memory = self.embed(context)
        states = []
        padding_mask = context == PAD
        row_indices = torch.arange(len(context), device=DEVICE)
        last_indices = (~padding_mask).sum(1) - 1
        for layer in self.encoder:
            memory = layer(memory)[0]
            states.append(memory[row_indices, last_indices].float())
        keys = self.key(memory)
        features = []
        for embedded in self.embed(decoder_inputs).unbind(1):
            states, feature = self.decode_step(states, embedded, memory, keys, padding_mask)
            features.append(feature)
        return torch.stack(features, 1)

    def decode_step(
        self, states: list[Tensor], embedded: Tensor, memory: Tensor, keys: Tensor, padding_mask: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Attends to `memory` and decodes one position. Returns the new states and the readout input."""
        energies = self.energy(torch.tanh(keys + self.query(states[-1])[:, None]))[..., 0]
        context_vector = (energies.masked_fill(padding_mask, -torch.inf).softmax(1)[:, None] @ memory)[:, 0]
        x = torch.cat([embedded, context_vector], 1)
        new_states = []
        for cell, state in zip(self.decoder, states, strict=True):
            x = cell(x, state)
            new_states.append(x)
        return new_states, torch.cat([x, context_vector, embedded], 1)
