"""The cache of compiled loops, and loading one from it."""

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from pipeline.core.location import Location
from pipeline.kernels import cpu

Entry = Callable[[Any, Any, Any], int]  # takes room for the result, room for an error, and the arguments' words
ENTRY = "entry"

_HERE = Path(__file__).parent
_VERSION = xxh3_128_digest(b"".join(path.read_bytes() for path in sorted(_HERE.parent.rglob("*.py"))))
_NUMBA_SETTINGS = sorted(each for each in os.environ.items() if re.match("NUMBA_(?!.*(CACHE|THREAD))", each[0]))
_MACHINE = repr((llvm.get_process_triple(), llvm.get_host_cpu_name(), sorted(cpu.features()), _NUMBA_SETTINGS))
_MACHINE += llvmlite.__version__
_engines: list[Any] = []  # each owns the memory of its code


def _folders() -> list[Path]:
    """The last is for a package that was installed read-only."""
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pca-pipeline")  # noqa: PTH111
    return [Path(os.environ.get("NUMBA_CACHE_DIR") or _HERE / "__pycache__"), own]


def cached(name: str, variant: str, make: Callable[[], bytes]) -> bytes:
    """A file starts with a digest of itself and of all the kernels' source, so a stale or torn one is remade."""
    files = [folder / f"{name}-{xxh3_64_hexdigest((variant + _MACHINE).encode())}.code" for folder in _folders()]
    for file in files:
        with suppress(OSError):
            data = file.read_bytes()
            if data == _sealed(contents := data[len(_VERSION) :]):
                return contents
    contents = make()
    for file in files:
        with suppress(OSError):
            Location(str(file)).write(_sealed(contents))
            break
    return contents


def _sealed(contents: bytes) -> bytes:
    return xxh3_128_digest(_VERSION + contents) + contents


def target_machine(name: str = "", features: str = "") -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=3, codemodel="jitdefault", jit=True)


def load(code: bytes) -> Entry:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(engine.get_function_address(ENTRY))


def _numba_features() -> bytes:
    """It turns AVX off on some virtual machines, and LLVM ends the process if it then meets such an instruction."""
    from numba.core.registry import cpu_target

    return str(cpu_target.target_context.codegen().magic_tuple()[2]).encode()


FEATURES = cpu.features(cached("features", "", _numba_features).decode())
REGISTER_LANES = 16 if "avx512bw" in FEATURES else 8
LANES = 2 * REGISTER_LANES  # six vectors of so many floats, and their operands, fit in the registers
