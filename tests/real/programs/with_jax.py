"""One of two JAX processes that fit a line together: `python with_jax.py INDEX`."""

import sys

import jax
import numpy as np
import pulse

index = int(sys.argv[1])
jax.distributed.initialize("127.0.0.1:29500", 2, index, cluster_detection_method="deactivate")
sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
loss = jax.jit(lambda slope, batch: ((slope * batch - 1) ** 2).mean())
update = jax.jit(lambda slope, batch: slope - 0.1 * jax.grad(loss)(slope, batch))
slope = np.float32(0)
for step in range(pulse.STEPS):
    batch = jax.make_array_from_process_local_data(sharding, np.random.rand(4).astype("float32"))
    slope = update(slope, batch).block_until_ready()
    pulse.beat()
    if step % 25 == 24:
        np.save(f"out-{index}.npy", [float(slope), float(loss(slope, batch))])
    if index == 0:
        pulse.save_slowly(step)
jax.distributed.shutdown()
