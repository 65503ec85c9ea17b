"""Build each Cython kernel once per instruction set of the target architecture."""

import os
import shutil
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNEL_DIR = Path("src/amserve/kernels")
# These modules contain no SIMD code, so they have one build for all CPUs.
SCALAR_MODULES = {"bitmaps", "columns", "cpu", "eviction", "recall_wire"}

# All variants must be bit-identical, so these flags come after the user's CFLAGS and override them.
# FMA contraction changes rounding, and linking with -ffast-math makes the whole process flush
# subnormal numbers to zero.
COMPILE_FLAGS = ["-O3", "-g0", "-DNDEBUG", "-fwrapv"]
COMPILE_FLAGS += ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]
LINK_FLAGS = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations"]
VARIANTS: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    COMPILE_FLAGS += ["-march=x86-64", "-mno-sse3", "-DX86_VARIANTS"]
    VARIANTS["avx2"] = ["-mavx2", "-mfma"]
    VARIANTS["avx512"] = ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
    "binding": False,  # Cython's own function type accounts for a fifth of the compile time
}


class BuildKernels(build_ext):
    """Cythonize each source once, then compile one copy of the C file per variant."""

    def run(self) -> None:
        if not any(Path(path, "Python.h").exists() for path in self.include_dirs):
            raise SystemExit(
                "Building amserve requires Python.h, which this Python installation lacks. "
                "Install python3-dev (Debian, Ubuntu) or python3-devel (Fedora), and try again."
            )
        self.parallel = self.parallel or os.cpu_count()
        if self.editable_mode:
            # The default is a temporary directory, which would defeat incremental builds.
            self.build_lib = "build/editable"
        for extension in self.extensions:
            *_, variant, name = extension.name.split(".")
            Path("src", *extension.name.split(".")[:-1]).mkdir(exist_ok=True)
            c_copy = Path("build", variant, f"{name}.c")
            c_copy.parent.mkdir(parents=True, exist_ok=True)
            extension.sources = [str(shutil.copy2(generate_c_file(extension.sources[0]), c_copy))]
        super().run()


def generate_c_file(source: str) -> Path:
    """Return the path of the C file for `source`, regenerated if it or setup.py has changed."""
    c_file = Path("build", source).with_suffix(".c")
    stale = c_file.exists() and c_file.stat().st_mtime < Path("setup.py").stat().st_mtime
    cythonize(
        source, build_dir="build", include_path=["src"], compiler_directives=DIRECTIVES, force=stale
    )
    return c_file


def create_extensions(source: Path) -> list[Extension]:
    """Return one extension per build variant of the `.pyx` file `source`."""
    packages = {f"amserve.kernels.{variant}": flags for variant, flags in VARIANTS.items()}
    if source.stem in SCALAR_MODULES:
        packages = {"amserve.kernels": []}
    return [
        Extension(
            f"{package}.{source.stem}",
            [str(source)],
            depends=sorted(map(str, KERNEL_DIR.glob("*.h"))),
            include_dirs=[str(KERNEL_DIR), numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            extra_compile_args=COMPILE_FLAGS + flags,
            extra_link_args=LINK_FLAGS,
        )
        for package, flags in packages.items()
    ]


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[ext for pyx in sorted(KERNEL_DIR.glob("*.pyx")) for ext in create_extensions(pyx)],
)
