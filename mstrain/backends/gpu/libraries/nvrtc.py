"""From CUDA source to a device's machine code."""

from __future__ import annotations

from hashlib import sha256

from mstrain.backends.cache import cached
from mstrain.backends.gpu.libraries import loader
from mstrain.errors import RunError

OPTIONS = (
    "--std=c++17",
    # A value that two kernels both compute must come out alike, since gradients compare them.
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)


def cubin(source: str, architecture: int) -> bytes:
    """For `sm_90`, the architecture is 90. The result is kept on disk."""
    identity = f"{loader.nvrtc().getVersion()} {OPTIONS} {architecture} {source}"
    key = f"g{sha256(identity.encode()).hexdigest()[:40]}"
    return cached(key, lambda: compiled(source, f"sm_{architecture}"))


def compiled(source: str, architecture: str) -> bytes:
    """A cubin for a real architecture, and PTX for one such as `compute_90`."""
    nvrtc = loader.nvrtc()
    options = [*OPTIONS, f"--gpu-architecture={architecture}", f"-I{loader.include_folder()}"]
    program = nvrtc.createProgram(source, "launch.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        code: bytes = (nvrtc.getCUBIN if architecture.startswith("sm_") else nvrtc.getPTX)(program)
        return code
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise RunError(f"NVRTC cannot compile a kernel for {architecture}: {log}") from None
    finally:
        nvrtc.destroyProgram(program)
