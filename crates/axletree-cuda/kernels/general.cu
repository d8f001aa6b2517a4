// The kernels that depend on no weight format and no tensor core.
#include "attend_split.cuh"
#include "elementwise.cuh"
#include "experts.cuh"
#include "gemm.cuh"
#include "rotate.cuh"
#include "rows.cuh"
#include "vectors.cuh"
