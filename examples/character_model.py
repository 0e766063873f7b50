"""Trains a character model twice from one seed, on stock PyTorch and swapped, and compares the two runs.

The text is the language reference that ships with Python for `help()`.
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import fusewright as fw
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CharacterModel(nn.Module):
    def __init__(self, alphabet: int, width: int, cell: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet, width)
        self.rnn = getattr(nn, cell)(width, width, num_layers=2)
        self.head = nn.Linear(width, alphabet)

    def forward(self, characters: Tensor) -> Tensor:
        return self.head(self.rnn(self.embedding(characters))[0])


def train(model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """Returns the loss of each step, and the median seconds that one took."""
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = F.cross_entropy(model(batch[:-1]).flatten(0, 1), batch[1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=512, help="of a training sequence")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--cell", choices=["RNN", "LSTM", "GRU"], default="RNN")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    alphabet, text = torch.tensor([ord(c) for c in "".join(topics.values())]).unique(return_inverse=True)
    starts = torch.randint(len(text) - options.length, (options.steps, 1, options.batch))
    batches = text[starts + torch.arange(options.length + 1)[:, None]].to(device)

    stock = CharacterModel(len(alphabet), options.width, options.cell)
    swapped = copy.deepcopy(stock)
    fw.swap(swapped)
    (stock_losses, stock_time), (losses, our_time) = (train(m.to(device), batches) for m in (stock, swapped))

    print(f"{'step':>5}{'stock':>9}{'swapped':>9}")
    for step in sorted({*range(0, options.steps, max(options.steps // 10, 1)), options.steps - 1}):
        print(f"{step:>5}{stock_losses[step]:>9.4f}{losses[step]:>9.4f}")
    difference = max(abs(a - b) for a, b in zip(stock_losses, losses, strict=True))
    print(f"The losses differ by at most {difference:.4f}.")
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU, where both runs are stock's"
    print(f"A step takes {stock_time * 1e3:.2f} ms on stock and {our_time * 1e3:.2f} ms swapped, on {name}.")


if __name__ == "__main__":
    main()
