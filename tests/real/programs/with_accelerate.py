"""A training loop under Accelerate, with evaluation and checkpoints."""

import data
import pulse
import torch
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), data.network()
model, optimizer, batches, held_out = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), data.loader(), data.loader(8, workers=0)
)
for step, batch in zip(range(pulse.STEPS), batches, strict=False):
    accelerator.backward(data.loss_of(model, batch))
    optimizer.step()
    optimizer.zero_grad()
    pulse.beat()
    if step % 25 == 24:
        with torch.no_grad():
            for sample in held_out:
                accelerator.gather(data.loss_of(model, sample))
        accelerator.save_state("out")
    if accelerator.is_main_process:
        pulse.save_slowly(step)
accelerator.end_training()
