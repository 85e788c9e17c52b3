"""widemargin compile: fills the Numba cache, for this processor or for a named one.

Code for another processor cannot run here. So the JIT warm-up runs on this processor, and a
subprocess that targets the other one then compiles the same signatures without calling them.
"""

import importlib
import os
import pickle
import subprocess
import sys
from typing import Any

from widemargin.cli.jit_warmup import warm_up_jit
from widemargin.engine.runtime.compile_cache import find_writable_directory
from widemargin.engine.runtime.jit import ENTRY_POINTS

# Prints the assembly of a 16-float vector addition, which uses the processor's widest registers.
_PROBE_SCRIPT = """
import sys
from llvmlite import binding as llvm
llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(sys.argv[1])
code = "define T @twice(T %x) { %y = fadd T %x, %x  ret T %y }".replace("T", "<16 x float>")
print(machine.emit_assembly(llvm.parse_assembly(code)))
"""
_FEATURES_BY_REGISTER = {"xmm": "+sse", "ymm": "+sse,+avx", "zmm": "+sse,+avx,+avx512f"}


def compile_all_functions(cpu: str | None) -> tuple[dict[str, Any], str]:
    cache_directory = find_writable_directory()
    environment = {} if cpu is None else _get_target_environment(cpu)
    warm_up_jit()
    signatures = [
        (function.py_func.__module__, function.py_func.__name__, signature)
        for function in ENTRY_POINTS
        for signature in function.signatures
    ]
    if environment:
        command, payload = [sys.executable, "-m", __name__], pickle.dumps(signatures)
        if subprocess.run(command, input=payload, env=os.environ | environment).returncode:
            raise ValueError(f"Compiling for {cpu} failed.")
    elif not all(function._cache.is_complete for function in ENTRY_POINTS):
        raise ValueError(f"Not all of the compiled code could be written to {cache_directory}.")
    target = cpu or "this processor"
    text = f"Compiled {len(signatures)} functions for {target} into {cache_directory}"
    assignments = " ".join(f"{name}={value}" for name, value in environment.items())
    text += f"\nTo use them, set {assignments}" * bool(assignments)
    report = {"functions": len(signatures), "folder": str(cache_directory)}
    return report | {"environment": environment}, text


def _get_target_environment(cpu: str) -> dict[str, str]:
    """Return the Numba environment variables that target `cpu`.

    The probe runs in a subprocess, because LLVM aborts on an unknown processor name.
    """
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE_SCRIPT, cpu], capture_output=True, text=True
    )
    if probe.returncode or "not a recognized processor" in probe.stderr or cpu in ("", "help"):
        raise ValueError(
            f"LLVM knows no processor {cpu!r} of this architecture. Its names include generic, "
            "x86-64-v3, skylake-avx512, znver3 and neoverse-n1."
        )
    supported = [
        flags for register, flags in _FEATURES_BY_REGISTER.items() if register in probe.stdout
    ]
    features = supported[-1] if supported else ""
    return {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}


if __name__ == "__main__":
    for module, name, signature in pickle.load(sys.stdin.buffer):
        (function := getattr(importlib.import_module(module), name)).compile(signature)
        if not function._cache.is_complete:
            sys.exit(
                f"error: the compiled code could not be written to {find_writable_directory()}."
            )
