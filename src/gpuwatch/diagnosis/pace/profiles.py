"""Condenses a rank's sampled stacks into a profile that can be compared with its peers'."""

from collections import Counter

from gpuwatch.model import frames as meanings
from gpuwatch.model.collectives import C10D_FILE
from gpuwatch.model.pace import THIRDS, Doing, Place, Profile
from gpuwatch.model.samples import Call, Recording, Sample, Thread
from gpuwatch.model.stacks import Frame, is_user_frame, user_frame

_OWN_FRAMES, _PLACES = 4, 24  # the most frames kept per stack, and distinct stacks per rank


def profile_of(recording: Recording) -> Profile:
    known = {
        sample: (_own(sample.stack.frames), _doing(sample, on_gpu=recording.on_gpu))
        for sample in set(recording.samples)
    }
    places = [known[sample] for sample in recording.samples]
    third = max(1, len(places) // THIRDS)
    waits = [doing in (Doing.PEER_WAIT, Doing.GPU_WAIT) for _, doing in places]
    first, second, last = (
        round(sum(waits[n * third : (n + 1) * third]) / third, 3) for n in range(THIRDS)
    )
    in_disk_wait = sum(sample.thread is Thread.DISK_WAIT for sample in recording.samples)
    return Profile(
        len(places),
        tuple(Place(*place, n) for place, n in Counter(places).most_common(_PLACES)),
        (first, second, last),
        recording.cores.queued,
        recording.cores.throttled,
        round(in_disk_wait / max(1, len(places)), 3),
    )


def _own(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    own = [f for f in frames if is_user_frame(f) and "/bin/" not in (f.file or "")[-40:]]
    return tuple(own[:_OWN_FRAMES] or filter(None, [user_frame(frames)]))


def waits_for_peers(sample: Sample, *, on_gpu: bool) -> bool:
    innermost = sample.stack.frames[0]
    if innermost.function == "_engine_run_backward":
        # On the CPU this thread computes the gradients, and sleeps only while DDP reduces them.
        return sample.thread is Thread.SLEEPS and not on_gpu
    return (innermost.file or "").endswith(C10D_FILE) or sample.stack.call is Call.PEERS


def _doing(sample: Sample, *, on_gpu: bool) -> Doing:
    frames = sample.stack.frames
    if waits_for_peers(sample, on_gpu=on_gpu):
        return Doing.PEER_WAIT
    if frames[0].function == "_engine_run_backward":
        return Doing.BACKWARD
    if meanings.shows("loads_data", frames):
        return Doing.LOADER
    return Doing.GPU_WAIT if on_gpu and sample.stack.call is Call.GPU else Doing.CODE
