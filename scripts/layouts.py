"""Regenerate the struct layouts that gpuwatch reads from other processes' memory.

    python scripts/layouts.py PYTHON [PYTHON ...]

For each interpreter this measures its own CPython headers and, if it has torch, that wheel's
headers. Nothing is run: the offsets are read from the compiler's assembly output, so a cross
compiler on PATH (aarch64-linux-gnu-g++) adds its architecture too.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gpuwatch.sensors.recorder.layouts import HEADER, fingerprint

SENSORS = Path(__file__).parent.parent / "src/gpuwatch/sensors"
ARCHITECTURES = ("x86_64", "aarch64")

DESCRIBE = """
import importlib.metadata as m, importlib.util as u, json, sys, sysconfig
torch = u.find_spec("torch")
print(json.dumps([sys.version_info[1], sysconfig.get_path("include"),
                  torch and torch.submodule_search_locations[0], torch and m.version("torch")]))
"""
TORCH_PRELUDE = """
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
using Recorder = c10d::FlightRecorder<c10::Event>;
using Entry = Recorder::Entry;
using Status = c10d::ProcessGroupStatus;
"""
PYTHON_PRELUDE = """
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_runtime.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_moduleobject.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#include <internal/pycore_dict.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif
"""


def offsets(struct: str, **members: str) -> dict[str, str]:
    return {name: f"offsetof({struct}, {member})" for name, member in members.items()}


def measure(command: list[str], prelude: str, wanted: dict[str, str]) -> dict[str, int]:
    body = "".join(f'__asm__("# =>{k} %c0" :: "i"((long)({v})));\n' for k, v in wanted.items())
    assembly = subprocess.run(
        [*command, "-w", "-S", "-o", "-", "-"],
        input=f"#include <stddef.h>\n{prelude}\nvoid probe(void) {{\n{body}}}",
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    return {name: int(value) for name, value in re.findall(r"=>(\w+) (\d+)", assembly)}


def torch_layout(compiler: str, root: Path) -> dict[str, int]:
    header = (root / HEADER).read_text()
    wanted = {
        **offsets("Recorder", enabled="enabled_", entries="entries_", capacity="max_entries_"),
        **offsets("Recorder", next="next_", count="id_", statuses="all_pg_status_"),
        **offsets("Status", enqueued="lastEnqueuedSeq", enqueued_name="lastEnqueuedWorkName"),
        **offsets("Status", completed="lastCompletedSeq", completed_name="lastCompletedWorkName"),
        **offsets("Status", started="lastStartedSeq"),
        "entry_size": "sizeof(Entry)",
        **offsets("Entry", id="id_", group_id="pg_id_", group="pg_name_", name="profiling_name_"),
        **offsets("Entry", seq="collective_seq_id_", is_p2p="isP2P_"),
        **offsets("Entry", p2p_seq="p2p_seq_id_", op_seq="op_id_"),
        **offsets("Entry", traceback="traceback_", created="time_created_", timeout="timeout_ms_"),
        **offsets("Entry", input_dims="input_dims_", output_dims="output_dims_", sizes="sizes_"),
        **offsets("Entry", input_dtypes="input_dtypes_", output_dtypes="output_dtypes_"),
        **offsets("Entry", retired="retired_", start_event="start_", end_event="end_"),
        **offsets("torch::CapturedTraceback", traceback_frames="frames_"),
        **offsets("c10d::ProcessGroup", group_rank="rank_", group_size="size_"),
    }
    if "reset_epoch_" in header:
        wanted |= offsets("Recorder", epoch="reset_epoch_")
    includes = [f"-I{root}/include", f"-I{root}/include/torch/csrc/api/include"]
    command = [compiler, "-xc++", "-std=c++20", "-fno-access-control", *includes]
    return measure(command, TORCH_PRELUDE, wanted) | {"header": fingerprint(header)}


def python_layout(minor: int, include: str) -> dict[str, dict[str, int]]:
    fixed = {
        **offsets("_PyRuntimeState", interpreter="interpreters.main"),
        **offsets("PyThreadState", thread_next="next", thread_pthread="thread_id"),
        **offsets("struct _gil_runtime_state", gil_holder="last_holder", gil_locked="locked"),
        **offsets("PyCodeObject", code_file="co_filename", code_name="co_name"),
        **offsets("PyCodeObject", code_lines="co_linetable", code_first_line="co_firstlineno"),
        **offsets("PyCodeObject", code_local_count="co_nlocals"),
        **offsets("PyCodeObject", code_constants="co_consts", code_names="co_names"),
        **offsets("PyTupleObject", tuple_items="ob_item"),
        **offsets("PyBytesObject", bytes_data="ob_sval"),
        **offsets("PyDictObject", dict_keys="ma_keys"),
        **offsets("PyModuleObject", module_dict="md_dict"),
        **offsets("PyDictObject", dict_values="ma_values"),
        **offsets("PyTypeObject", type_name="tp_name", type_size="tp_basicsize"),
        **offsets("PyTypeObject", type_flags="tp_flags", type_dict_offset="tp_dictoffset"),
        **offsets("PyHeapTypeObject", type_keys="ht_cached_keys"),
        **offsets("PyThreadState", thread_handling="exc_info"),
        **offsets("_PyErr_StackItem", handled="exc_value", handled_before="previous_item"),
        **offsets("PyBaseExceptionObject", error_args="args", error_context="context"),
        **offsets("PyBaseExceptionObject", error_traceback="traceback"),
        **offsets("PyTracebackObject", traceback_next="tb_next", traceback_frame="tb_frame"),
        **offsets("PyTracebackObject", traceback_position="tb_lasti"),
        "ascii_data": "sizeof(PyASCIIObject)",
        "unicode_data": "sizeof(PyCompactUnicodeObject)",
    }
    published: dict[str, str] = {}
    if minor == 10:
        fixed |= offsets("PyInterpreterState", threads="tstate_head")
        fixed |= offsets("PyThreadState", thread_frame="frame")
        fixed |= offsets("PyCodeObject", code_local_names="co_varnames")
        fixed |= offsets("PyCodeObject", code_cells="co_cellvars", code_free="co_freevars")
        fixed |= offsets("PyFrameObject", frame_back="f_back", frame_code="f_code")
        fixed |= offsets("PyFrameObject", frame_position="f_lasti", frame_globals="f_globals")
        fixed |= offsets("PyFrameObject", frame_locals="f_localsplus")
        fixed |= offsets("PyFrameObject", frame_stack="f_valuestack", frame_depth="f_stackdepth")
        fixed |= offsets("PyCoroObject", coroutine_frame="cr_frame")
    else:
        fixed |= offsets("PyInterpreterState", threads="threads.head")
        fixed |= offsets("PyThreadState", thread_frame="cframe" if minor < 13 else "current_frame")
        fixed |= offsets("PyThreadState", thread_tid="native_thread_id")
        fixed |= offsets("PyCodeObject", code_local_names="co_localsplusnames")
        fixed |= offsets("PyCodeObject", code_body="co_code_adaptive")
        fixed |= offsets("PyFrameObject", frame_data="f_frame")
        fixed |= offsets("PyCoroObject", coroutine_frame="cr_iframe")
        top = {"frame_depth": "stacktop"} if minor < 14 else {"frame_stack": "stackpointer"}
        fixed |= offsets("_PyInterpreterFrame", **top)
        fixed |= offsets(
            "_PyInterpreterFrame",
            frame_back="previous",
            frame_code="f_code" if minor < 13 else "f_executable",
            frame_position="prev_instr" if minor < 13 else "instr_ptr",
            frame_globals="f_globals",
            frame_locals="localsplus",
            frame_entry="is_entry" if minor == 11 else "owner",
        )
    if minor in (11, 12):
        fixed |= offsets("_PyCFrame", cframe_frame="current_frame")
    if minor < 12:
        fixed |= offsets("_PyRuntimeState", gil="ceval.gil")
    else:
        fixed |= offsets("PyInterpreterState", gil="ceval.gil")
    if minor >= 13:
        # These move between patch releases, so the process's own table is read instead.
        published = offsets(
            "_Py_DebugOffsets",
            threads="interpreter_state.threads_head",
            gil="interpreter_state.ceval_gil",
            thread_next="thread_state.next",
            thread_frame="thread_state.current_frame",
            thread_pthread="thread_state.thread_id",
            thread_tid="thread_state.native_thread_id",
            free_threaded="free_threaded",
        )
    command = ["gcc", "-xc", f"-I{include}", f"-I{include}/internal"]
    return {
        "fixed": measure(command, PYTHON_PRELUDE, fixed),
        "published": measure(command, PYTHON_PRELUDE, published),
    }


def save(path: Path, key: str, layout: object) -> None:
    known = json.loads(path.read_text()) if path.exists() else {}
    print(f"{path.parent.name} {key}: {'unchanged' if known.get(key) == layout else 'written'}")
    known[key] = layout
    rows = (f'  "{name}": {json.dumps(known[name])}' for name in sorted(known))
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def main() -> None:
    for python in sys.argv[1:] or sys.exit(__doc__):
        described = subprocess.check_output([python, "-c", DESCRIBE])
        minor, include, torch_root, version = json.loads(described)
        save(SENSORS / "cpython/layouts.json", f"3.{minor}", python_layout(minor, include))
        for machine in ARCHITECTURES if torch_root else ():
            if compiler := shutil.which(f"{machine}-linux-gnu-g++"):
                key = f"{'.'.join(version.split('.')[:2])}-{machine}"
                layout = torch_layout(compiler, Path(torch_root))
                save(SENSORS / "recorder/layouts.json", key, layout)


if __name__ == "__main__":
    main()
