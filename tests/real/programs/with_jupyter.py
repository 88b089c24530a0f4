"""Somebody at a notebook, who runs a cell that trains, thinks, and runs it again."""

import os
import time

import pulse
from jupyter_client.manager import start_new_kernel

CELL = """for batch in data.loader(20, workers=0):
    data.loss_of(model, batch).backward()
    pulse.beat()
"""
session = {"JPY_SESSION_NAME": os.path.abspath("explore.ipynb")}
manager, client = start_new_kernel(startup_timeout=300, env=os.environ | session)
client.execute_interactive("import data, pulse\nmodel = data.network()\ndriver = pulse.open_gpu()")
for run in range(cells := pulse.STEPS // 10):
    client.execute_interactive(CELL)
    time.sleep(pulse.LONG if run == cells // 2 else 0.2)
manager.shutdown_kernel()
