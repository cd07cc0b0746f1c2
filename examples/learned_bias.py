"""Train a table of relative positions on the CPU, through `flex_attention`.

Each position must name the tokens that came 3 and 17 places earlier in its document. The model has
no other sense of position, so its two heads can learn that only in the table.

Needs the `torch` extra.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from startile.torch import flex_attention

VOCABULARY, HEADS, SIZE, REACH = 16, 2, 16, 32
LAGS, TOKENS, DOCUMENT = (3, 17), 1024, 200


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Embedding(VOCABULARY, 3 * HEADS * SIZE)
        self.table = nn.Parameter(torch.zeros(HEADS, REACH + 1))
        self.readouts = nn.Parameter(torch.randn(HEADS, SIZE, VOCABULARY) / SIZE)

    def score_mod(self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + self.table[h, (i - j).clamp(0, REACH)]

    def forward(self, tokens: Tensor, blocks: BlockMask) -> Tensor:
        """Each head's logits."""
        q, k, v = self.qkv(tokens).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        return flex_attention(q, k, v, self.score_mod, blocks, scale=0.01) @ self.readouts


def same_document(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i // DOCUMENT == j // DOCUMENT) & (j <= i)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model, blocks = Model(), create_block_mask(same_document, None, None, TOKENS, TOKENS, "cpu")
    rates = [{"params": [model.table], "lr": 0.3}, {"params": [model.qkv.weight, model.readouts]}]
    optimizer = torch.optim.Adam(rates, lr=0.03)
    has_answer = torch.arange(TOKENS) % DOCUMENT >= max(LAGS)
    for step in range(steps):
        tokens = torch.randint(VOCABULARY, (2, TOKENS))
        answers = torch.stack([tokens.roll(lag, 1) for lag in LAGS], 1)
        logits = model(tokens, blocks)[:, :, has_answer]
        loss = nn.functional.cross_entropy(logits.flatten(0, 2), answers[..., has_answer].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.3f}")
    print("The heads look back by", model.table.argmax(1).tolist())


if __name__ == "__main__":
    main()
