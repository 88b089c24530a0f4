"""A host that waits for its GPU is computing."""

from support.timing import compare, start_timed


def test_a_wait_for_the_gpu_counts_as_compute(box, bed):
    job = start_timed(box, "no_workers", python=bed.python, env=bed.env | {"DEVICE": "cuda"})
    found = compare(box, job, "--for", "4")
    lines = {
        line["phase"]: line["frame"]["function"] for line in found.job["profile"]["lines"][::-1]
    }
    assert (lines["compute"], lines["data"]) == ("learn", "decode_clip")
    assert found.job["time_shares"]["other"] < found.job["time_shares"]["compute"]
    assert "set num_workers" in found.advice
