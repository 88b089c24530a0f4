"""FSDP2, with evaluation and distributed checkpoints."""

import data
import pulse
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), data.network()
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in zip(range(pulse.STEPS), data.loader(), strict=False):
    data.loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    pulse.beat()
    if step % 25 == 24:
        with torch.no_grad():
            dist.all_reduce(data.loss_of(model, batch))
        checkpoint.save(model.state_dict(), checkpoint_id="out")
    if dist.get_rank() == 0:
        pulse.save_slowly(step)
dist.destroy_process_group()
