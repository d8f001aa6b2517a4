// The kernels of one weight format. The host compiles this once for each, with FORMAT defined.
#include "decode.cuh"
#include "matvec.cuh"

LARGE_KERNEL(NAMED(matvec, FORMAT), MATVEC_THREADS, Matvec) {
    // Formats with many registers for a unit would spill at the full depth.
    matvec<FORMAT, 1, sizeof(FORMAT::Raw) <= 32 ? MATVEC_DEPTH : MATVEC_DEPTH / 2>(p);
}
LARGE_KERNEL(NAMED(matvec4, FORMAT), MATVEC_THREADS, Matvec) { matvec<FORMAT, 4, 2>(p); }

#if BLOCK_LEN > 1
KERNEL(NAMED(expand, FORMAT), EXPAND_THREADS, Expand) { expand<FORMAT>(p); }
KERNEL(NAMED(decode, FORMAT), 256, Indexed) { decode<FORMAT>(p); }
#endif
