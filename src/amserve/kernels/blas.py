"""The C functions of SciPy's BLAS and LAPACK, which `blas.pxd` declares.

A `cimport` from `scipy.linalg` would first import that whole package, which takes ten times as
long as loading its two extension modules.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import scipy


def _load_functions(name: str) -> Any:
    """Return the function capsules of the extension module `scipy.linalg.<name>`."""
    qualified_name = f"scipy.linalg.{name}"
    if (module := sys.modules.get(qualified_name)) is None:
        spec = PathFinder.find_spec(qualified_name, [str(Path(scipy.__file__).with_name("linalg"))])
        if spec is None or spec.loader is None:
            raise ModuleNotFoundError(f"SciPy has no module {qualified_name}", name=qualified_name)
        spec.loader.exec_module(module := module_from_spec(spec))
        sys.modules.pop(qualified_name, None)  # so that a later import binds it to its package
    return module.__pyx_capi__


__pyx_capi__ = _load_functions("cython_blas") | _load_functions("cython_lapack")
