"""DWARF unwinding of copied threads, by elfutils' libdw."""

import ctypes
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_uint, c_uint64, c_void_p

from gpuwatch.capture.images import NativeImage, ThreadImage
from gpuwatch.system.dwarf import load_libdw

MAX_FRAMES = 512
_SIGNATURES = {
    "begin": (c_void_p, [c_void_p]),
    "end": (None, [c_void_p]),
    "report_module": (c_void_p, [c_void_p, c_char_p, c_uint64, c_uint64]),
    "report_end": (c_int, [c_void_p, c_void_p, c_void_p]),
    "attach_state": (c_bool, [c_void_p, c_void_p, c_int, c_void_p, c_void_p]),
    "thread_state_registers": (c_bool, [c_void_p, c_int, c_uint, c_void_p]),
    "thread_state_register_pc": (None, [c_void_p, c_uint64]),
    "getthread_frames": (c_int, [c_void_p, c_int, c_void_p, c_void_p]),
    "frame_pc": (c_bool, [c_void_p, c_void_p, c_void_p]),
}


def load() -> ctypes.CDLL:
    library = load_libdw()
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, f"dwfl_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def unwind(
    dw: ctypes.CDLL, image: NativeImage, open_module: Callable[[str], int]
) -> dict[int, list[int]]:
    """Each thread's code addresses, innermost first.

    A return address is reduced by 1, so that it lies within the call instruction.
    """
    current: ThreadImage | None = None
    addresses: list[int] = []

    def find_elf(_module: int, _data: int, name: bytes, *_: object) -> int:
        return open_module(os.fsdecode(name))

    def read_word(_dwfl: int, address: int, result: "ctypes._Pointer[c_uint64]", _: int) -> bool:
        for start, data in current.memory if current else ():
            if start <= address <= start + len(data) - 8:
                result[0] = int.from_bytes(data[address - start : address - start + 8], "little")
                return True
        return False

    def set_registers(thread: int, _: int) -> bool:
        assert current is not None
        for number, value in current.registers.items():
            dw.dwfl_thread_state_registers(thread, number, 1, ctypes.byref(c_uint64(value)))
        dw.dwfl_thread_state_register_pc(thread, current.pc)
        return True

    def on_frame(frame: int, _: int) -> int:
        pc, exact = c_uint64(), c_bool()
        if dw.dwfl_frame_pc(frame, ctypes.byref(pc), ctypes.byref(exact)):
            addresses.append(pc.value if exact.value else pc.value - 1)
            return len(addresses) >= MAX_FRAMES
        return 1

    # Separate debug files are never looked for: that can mean a network request.
    finders = [
        CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_uint64, c_void_p, c_void_p)(find_elf),
        CFUNCTYPE(c_int)(lambda: -1),
    ]
    readers = [
        CFUNCTYPE(c_int)(lambda: 0),  # next_thread
        CFUNCTYPE(c_bool)(lambda: True),  # get_thread
        CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)(read_word),
        CFUNCTYPE(c_bool, c_void_p, c_void_p)(set_registers),
    ]
    finder_table = (c_void_p * 4)(*(ctypes.cast(f, c_void_p) for f in finders))
    reader_table = (c_void_p * 6)(*(ctypes.cast(f, c_void_p) for f in readers))
    each_frame = CFUNCTYPE(c_int, c_void_p, c_void_p)(on_frame)

    session = dw.dwfl_begin(finder_table)
    for module in image.modules:
        dw.dwfl_report_module(session, os.fsencode(module.path), module.start, module.end)
    dw.dwfl_report_end(session, None, None)
    attached = dw.dwfl_attach_state(session, None, 1, reader_table, None)
    stacks = {}
    for current in image.threads:
        addresses.clear()
        if attached:
            dw.dwfl_getthread_frames(session, current.tid, each_frame, None)
        stacks[current.tid] = list(addresses) or [current.pc]
    dw.dwfl_end(session)
    return stacks
