# The functions that `blas.py` exports. An import checks each signature against SciPy's, by the
# names of its types, so each library keeps its own aliases of float and double.

from scipy.linalg.cython_blas cimport d, s
from scipy.linalg.cython_lapack cimport d as ld

cdef void dgemm(char*, char*, int*, int*, int*, d*, d*, int*, d*, int*, d*, d*, int*) noexcept nogil
cdef void sgemm(char*, char*, int*, int*, int*, s*, s*, int*, s*, int*, s*, s*, int*) noexcept nogil
cdef void dgemv(char*, int*, int*, d*, d*, int*, d*, int*, d*, d*, int*) noexcept nogil
cdef void sgemv(char*, int*, int*, s*, s*, int*, s*, int*, s*, s*, int*) noexcept nogil
cdef void dsyrk(char*, char*, int*, int*, d*, d*, int*, d*, d*, int*) noexcept nogil
cdef void ssyrk(char*, char*, int*, int*, s*, s*, int*, s*, s*, int*) noexcept nogil
cdef void dtrsm(char*, char*, char*, char*, int*, int*, d*, d*, int*, d*, int*) noexcept nogil
cdef void dtrsv(char*, char*, char*, int*, d*, int*, d*, int*) noexcept nogil
cdef void dpotrf(char*, int*, ld*, int*, int*) noexcept nogil
cdef void dpotri(char*, int*, ld*, int*, int*) noexcept nogil
cdef void dsytrd(char*, int*, ld*, int*, ld*, ld*, ld*, ld*, int*, int*) noexcept nogil
cdef void dormtr(
    char*, char*, char*, int*, int*, ld*, int*, ld*, ld*, int*, ld*, int*, int*
) noexcept nogil
