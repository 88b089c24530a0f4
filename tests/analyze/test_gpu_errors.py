"""Why a GPU ran out of memory, and which kernel faulted, from a log alone."""

import sys

import pytest
from support.analysis import report_of

OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 31.75 GiB total "
    "capacity; {} GiB already allocated; 100.00 MiB free; {} GiB reserved in total)"
)
ASYNC = """OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 1.00 GiB
Requested               : 97.50 GiB
Device limit            : 8.00 GiB
Free (according to CUDA): 6.71 GiB"""
CORE_DUMP = """[11:52:08.310552] coredump: Starting GPU coredump generation
[11:52:08.310552] coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_ILLEGAL_ADDRESS (14)
[11:52:08.310552] coredump: Stack trace (lane masks: active 0xFFFFFFFF, valid 0xFFFFFFFF):
[11:52:08.310552] coredump:   #0\t0x7f52c1a0e6a0\t_Z12scatter_rowsPKfPfi
"""


def message(allocated, own, others=(), *, mine="Including non-PyTorch memory, this process"):
    listed = "".join(f"Process {pid} has {held:.2f} GiB memory in use. " for pid, held in others)
    free = 79.1 - own - sum(held for _, held in others)
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
        f"capacity of 79.10 GiB of which {free:.2f} GiB is free. {listed}{mine} has {own:.2f} GiB "
        f"memory in use. Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, and "
        "200.00 MiB is reserved by PyTorch but unallocated."
    )


def traceback(error, rank=None):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n{error}'
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{x}\n" for x in text.split("\n"))


@pytest.fixture
def verdict(tmp_path):
    def read(text):
        (tmp_path / "job.log").write_text(text)
        (incident,) = report_of(tmp_path / "job.log")["incidents"]
        return incident | {"said": f"{incident['summary']} {incident['advice']}"}

    return read


CONTEXTS = [(4001 + n, 0.5) for n in range(7)]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (traceback(OLD.format("29.90", "30.20")), "needs more"),
        (traceback(OLD.format("20.00", "30.20")), "fragmented"),
        (traceback(OLD.format("4.00", "4.20")), "other processes held"),
        (traceback(ASYNC), "more than the whole GPU"),
        (traceback(message(77, 78, mine="Process 7731")), "needs more"),
        (traceback(message(8, 78)), "69.80 GiB outside torch"),
        (traceback(message(74, 75, CONTEXTS), rank=0), "7 other ranks of this job held 3.50 GiB"),
        (traceback(message(74, 75, CONTEXTS)), "needs more"),
        (traceback(message(37, 38, [(4001, 20), (90210, 20)]), rank=0), "pid 4001 held 20.00 GiB"),
        ("".join(traceback(message(77, 78), rank) for rank in range(4)), "ranks 0-3 raised"),
    ],
)
def test_why_a_gpu_ran_out_of_memory(verdict, log, words):
    assert words in verdict(log)["said"]


@pytest.mark.parametrize(
    ("steps", "allocated", "suspects_a_leak"),
    [(400, "29.90", True), (400, "26.00", True), (400, "15.00", False), (3, "29.90", False)],
)
def test_a_gpu_that_fills_after_many_steps_may_leak(verdict, steps, allocated, suspects_a_leak):
    log = "".join(f"step {step} loss 0.5\n" for step in range(steps))
    advice = verdict(log + traceback(OLD.format(allocated, "30.20")))["advice"]
    assert ("first look for a leak" in advice) == suspects_a_leak


@pytest.mark.parametrize(("ranks", "words"), [([2], "Only rank 2 of 4"), (range(4), "All 4 ranks")])
def test_whether_one_rank_or_all_ran_out(verdict, ranks, words):
    start = "".join(
        f"h:1:1 [{n}] NCCL INFO comm 0x1 rank {n} nranks 4 - Init COMPLETE\n" for n in range(4)
    )
    assert words in verdict(start + "".join(traceback(message(77, 78), n) for n in ranks))["said"]


def test_the_advice_on_a_fault_is_the_command_that_names_its_kernel(box):
    (box.directory / "train.py").write_text(
        "import os, sys\n"
        "if os.environ.get('CUDA_COREDUMP_SHOW_PROGRESS'):\n"
        f"    print({CORE_DUMP!r}, file=sys.stderr, flush=True)\n"
        "    os.abort()\n"
        "raise RuntimeError('CUDA error: an illegal memory access was encountered')\n"
    )
    command = [sys.executable, "train.py", "--layers", "2"]
    (first,) = box.run(command)[1]["incidents"]
    assert "innocent later call" in first["advice"] and first["kernel"] is None
    assert first["advice"].endswith(f"gpuwatch run --gpu-core-dump -- {' '.join(command)}")
    (second,) = box.run(command, "--gpu-core-dump")[1]["incidents"]
    assert (second["kind"], second["kernel"]) == ("cuda_error", "scatter_rows")
