"""Ray Train with two workers, which report metrics and checkpoints."""

import os
import tempfile

import ray
from ray.train import Checkpoint, CheckpointConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model


def train():
    import data
    import pulse
    import torch

    model, first = prepare_model(data.network()), ray.train.get_context().get_world_rank() == 0
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in zip(range(pulse.STEPS), data.loader(workers=0), strict=False):
        (loss := data.loss_of(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        pulse.beat()
        if first:
            pulse.save_slowly(step)
        if step % 50 == 49:
            with tempfile.TemporaryDirectory() as folder:
                torch.save(model.state_dict(), f"{folder}/model.pt")
                saved = Checkpoint.from_directory(folder) if first else None
                ray.train.report({"loss": loss.item()}, checkpoint=saved)


ray.init(
    num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20
)
keep = CheckpointConfig(num_to_keep=1)
TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=2),
    torch_config=TorchConfig(backend="gloo"),
    run_config=RunConfig(name="finetune", storage_path=os.getcwd(), checkpoint_config=keep),
).fit()
