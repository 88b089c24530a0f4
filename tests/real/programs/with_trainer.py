"""Hugging Face's Trainer on a small GPT-2, with evaluation and checkpoints."""

import os

import pulse
from data import Tokens
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Pulse(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        pulse.beat()
        if state.is_world_process_zero:
            pulse.save_slowly(state.global_step)


arguments = TrainingArguments(
    "out",
    max_steps=pulse.STEPS,
    per_device_train_batch_size=2,
    use_cpu=True,
    report_to=[],
    eval_strategy="steps",
    eval_steps=25,
    save_steps=25,
    save_total_limit=1,
    dataloader_num_workers=1,
    dataloader_persistent_workers=True,
    ddp_backend="gloo" if "RANK" in os.environ else None,
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=1, n_head=2))
trainer = Trainer(model, arguments, train_dataset=Tokens(), eval_dataset=Tokens(8))
trainer.add_callback(Pulse())
trainer.train()
