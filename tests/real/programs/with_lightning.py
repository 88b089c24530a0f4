"""Lightning, which starts its own second rank, with validation and checkpoints."""

import data
import lightning
import pulse
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = data.network()

    def training_step(self, batch, index):
        pulse.beat()
        if self.global_rank == 0:
            pulse.save_slowly(self.global_step)
        return data.loss_of(self.network, batch)

    def validation_step(self, batch, index):
        self.log("loss", data.loss_of(self.network, batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=pulse.STEPS, val_check_interval=25
).fit(Model(), data.loader(), data.loader(8, workers=0))
