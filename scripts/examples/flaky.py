"""A test that fails for some seeds."""

import os
import random


def test_batches_are_full():
    rows = random.Random(os.environ["GPUWATCH_SEED"]).choice([64] * 5 + [63])
    assert rows % 32 == 0
