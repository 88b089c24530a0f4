"""A data set that is read by loader workers."""

import torch
from torch.utils.data import DataLoader, Dataset


class Tokens(Dataset):
    def __init__(self, length=10**6):
        self._length = length

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        ids = torch.randint(0, 256, (16,))
        return {"input_ids": ids, "labels": ids}


def loader(length=10**6, workers=1):
    return DataLoader(Tokens(length), 2, num_workers=workers, persistent_workers=workers > 0)


def network():
    layers = torch.nn.Embedding(256, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 256)
    return torch.nn.Sequential(*layers)


def loss_of(model, batch):
    logits = model(batch["input_ids"])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
