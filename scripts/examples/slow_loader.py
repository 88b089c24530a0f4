"""The loader decodes every clip in the training process."""

import time

import torch


def decode_clip(index):
    end = time.process_time() + 0.01
    while time.process_time() < end:
        index += 1
    return torch.randn(512)


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return decode_clip(index)


model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24)))
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(torch.utils.data.DataLoader(Clips(), batch_size=8)):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("step", step, flush=True)
