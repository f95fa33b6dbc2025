"""Runs clang-tidy on the given source files, and through them on the headers that they include.

CUDA files get clang's host pass, which parses and checks kernel bodies too.
"""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

from torch.utils import cpp_extension

COMMON = [
    "-std=c++20",
    "-Wall",
    "-Wno-unknown-pragmas",
    "-Icsrc",
    "-Icsrc/library",
    f"-isystem{cpp_extension.CUDA_HOME}/include",
    f"-isystem{cpp_extension.CUDA_HOME}/include/cccl",
]
CUDA = [
    "-xcuda",
    "--cuda-host-only",
    f"--cuda-path={cpp_extension.CUDA_HOME}",
    "-nocudalib",
    "-Wno-unknown-cuda-version",
]
BINDING = [
    "-DAT_PER_OPERATOR_HEADERS",
    '-DTNO_CUDA_TARGETS="sm_90a"',
    '-DTNO_TORCH_VERSION="0"',
    f"-isystem{sysconfig.get_path('include')}",
    *(f"-isystem{folder}" for folder in cpp_extension.include_paths()),
]
# To the emulator, kernels are plain C++, and its ptx/ folder hides the real one.
EMULATOR = ["-Itests/emulator/include", "-Itests/emulator"]
EMULATED_KERNEL = ["-xc++", "-include", "cuda_language.h"]


def flags_for(file: str) -> list[str]:
    if file.startswith("tests/emulator/"):
        return EMULATOR + COMMON + (EMULATED_KERNEL if file.endswith(".cu") else [])
    return COMMON + (CUDA if file.endswith(".cu") else BINDING)


def passes(file: str) -> bool:
    command = ["clang-tidy", "--quiet", file, "--", *flags_for(file)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main(files: list[str]) -> int:
    sources = [file for file in files if file.endswith((".cpp", ".cu"))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, sources)).count(False)
    print(f"clang-tidy: findings in {failures} of {len(sources)} files")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
