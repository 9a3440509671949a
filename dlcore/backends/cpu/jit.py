"""From LLVM IR to callable addresses, through a cache of object code on disk."""

import hashlib
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from dlcore.backends.cache import cache_folder, store
from dlcore.backends.cpu.target import Target, host_target

# In IR, functions are named @SYMBOL0, @SYMBOL1, ...; a digest of the IR then makes them unique.
SYMBOL = "dlcore_function_"

_loaded: set[str] = set()
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Linking in this process needs code that can lie at any address.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True
    )


machine = cache(_new_machine)


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_target()))


def optimised(source: str, target: Target) -> Any:
    """Kernels arrive unrolled and vectorised, so a few quick passes are enough."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine(target).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    passes.run(module, llvm.create_pass_builder(machine(target), options))
    return module


def _object_code(source: str, digest: str, target: Target) -> bytes:
    # LLVM crashes on a damaged object file, so each starts with its checksum.
    path = cache_folder("kernels") / f"{digest}.bin"
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    code = machine(target).emit_object(optimised(source, target))
    store(path, hashlib.sha256(code).digest() + code)
    return code


def load(source: str, functions: int, target: Target) -> list[int]:
    """The address of each function of a module."""
    digest = hashlib.sha256(f"{llvmlite.__version__}{target}{source}".encode()).hexdigest()[:32]
    prefix = f"{SYMBOL}{digest}_"
    with _lock:
        if digest not in _loaded:
            code = _object_code(source.replace(SYMBOL, prefix), digest, target)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _loaded.add(digest)
        return [_engine().get_function_address(f"{prefix}{i}") for i in range(functions)]
