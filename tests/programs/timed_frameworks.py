"""Trainer or Lightning, timed by their own callbacks: timed_frameworks.py NAME WORKERS DELAY.

It answers on its standard streams as timed.py does.
"""

import collections
import json
import os
import sys
import threading
import time

import torch

NAME, WORKERS, DELAY = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
spent, clock = collections.Counter(), {"at": time.perf_counter(), "steps": 0, "counted": 0}


def answer():
    while os.read(0, 64):  # a thread that holds sys.stdin's lock would block each new worker
        total = spent.total()
        shares = {phase: seconds / total for phase, seconds in spent.items()}
        step = total / max(1, clock["steps"] - clock["counted"])
        print(json.dumps(shares | {"step": step}), file=sys.__stdout__, flush=True)
        spent.clear()
        clock["counted"] = clock["steps"]


def ends(phase):
    before, clock["at"] = clock["at"], time.perf_counter()
    spent[phase] += clock["at"] - before
    clock["steps"] += phase == "compute"
    if phase == "compute" and clock["steps"] == 5 and os.environ.get("RANK", "0") == "0":
        threading.Thread(target=answer, daemon=True).start()
        print(os.getpid(), file=sys.__stdout__, flush=True)


def decode_clip():
    time.sleep(DELAY)


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        decode_clip()
        tokens = torch.randint(0, 256, (64,))
        return {"input_ids": tokens, "labels": tokens}


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = GPT2Config(vocab_size=256, n_positions=64, n_embd=256, n_layer=2, n_head=4)
    return GPT2LMHeadModel(sizes)


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            ends("data")

        def on_step_end(self, *_, **__):
            ends("compute")

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        dataloader_num_workers=WORKERS,
        ddp_backend="gloo" if "RANK" in os.environ else None,
    )
    Trainer(language_model(), arguments, train_dataset=Tokens(), callbacks=[Clock()]).train()


def lightning():
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_start(self, *_):
            ends("data")

        def on_train_batch_end(self, *_):
            ends("compute")

    devices = int(os.environ.get("WORLD_SIZE", 1))
    fitter = pl.Trainer(accelerator="cpu", devices=devices, max_epochs=1, barebones=True)
    fitter.fit(Module(), torch.utils.data.DataLoader(Tokens(), 4, num_workers=WORKERS))


sys.stdout = sys.stderr
globals()[NAME]()
