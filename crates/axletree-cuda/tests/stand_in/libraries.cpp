// Stand-ins for the run-time compilers, which compile nothing, and for the BLAS libraries.
#include <cstring>

#include "state.h"

static const char CODE[] = "the stand-in's code object", LOG[] = "the stand-in's log";

static float half_at(const char* matrix, size_t index, int type) {
    uint16_t bits = ((const uint16_t*)matrix)[index];
    return type == 2 ? (float)__builtin_bit_cast(_Float16, bits) : __builtin_bit_cast(float, (uint32_t)bits << 16);
}

extern "C" {

int create_program(void** program) {
    CALL(false);
    *program = nullptr;
    return 0;
}
int compile() {
    CALL(false);
    return 0;
}
int destroy_program() { return 0; }
int code_size(void*, size_t* size) {
    *size = sizeof CODE;
    return 0;
}
int code(void*, char* bytes) {
    strcpy(bytes, CODE);
    return 0;
}
int log_size(void*, size_t* size) {
    *size = sizeof LOG;
    return 0;
}
int log_text(void*, char* bytes) {
    strcpy(bytes, LOG);
    return 0;
}

int create_blas(Stream** handle) {
    CALL(true);
    values["objects"]++;
    *handle = new Stream;
    return 0;
}
int set_stream(Stream* handle, Stream stream) {
    *handle = stream;
    return 0;
}

int destroy_blas(Stream* handle) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    values["objects"]--;
    delete handle;
    return 0;
}

// Only the transpose of A times B, from 16-bit floats to F32. The first operation is one more than the second for
// every vendor.
int gemm(Stream* handle, int a_operation, int b_operation, int m, int n, int k, const float* alpha, uint64_t a,
         int a_type, int a_leading, uint64_t b, int b_type, int b_leading, const float* beta, uint64_t c, int c_type,
         int c_leading, int, int) {
    CALL(true);
    if (a_operation != b_operation + 1 || a_type != b_type || c_type != 0 || *alpha != 1 || *beta != 0) return 15;
    if (a_leading < k || b_leading < k || c_leading < m) return 7;
    return enqueue(*handle, [=] {
        const char* left = simt::find(a, 2 * ((m - 1ull) * a_leading + k));
        const char* right = simt::find(b, 2 * ((n - 1ull) * b_leading + k));
        float* result = (float*)simt::find(c, 4 * ((n - 1ull) * c_leading + m));
        if (!left || !right || !result) return 700;
        for (size_t column = 0; column < n && !values["broken:gemm_ex"]; column++) {
            for (size_t row = 0; row < m; row++) {
                float sum = 0;
                for (size_t i = 0; i < k; i++)
                    sum += half_at(left, row * a_leading + i, a_type) * half_at(right, column * b_leading + i, b_type);
                result[column * c_leading + row] = sum;
            }
        }
        return 0;
    });
}

}  // extern "C"

#define COMPILER(prefix, Code)                      \
    EXPORT(prefix##CreateProgram, create_program)   \
    EXPORT(prefix##CompileProgram, compile)         \
    EXPORT(prefix##DestroyProgram, destroy_program) \
    EXPORT(prefix##GetProgramLogSize, log_size)     \
    EXPORT(prefix##GetProgramLog, log_text)         \
    EXPORT(prefix##Get##Code##Size, code_size)      \
    EXPORT(prefix##Get##Code, code)
#define BLAS(prefix, version, GemmEx)              \
    EXPORT(prefix##Create##version, create_blas)   \
    EXPORT(prefix##SetStream##version, set_stream) \
    EXPORT(prefix##Destroy##version, destroy_blas) \
    EXPORT(prefix##GemmEx, gemm)

COMPILER(hiprtc, Code)
COMPILER(mtrtc, FatBin)
BLAS(cublas, _v2, GemmEx)
BLAS(hipblas, , GemmEx_v2)
EXPORT(rocblas_create_handle, create_blas)
BLAS(mublas, , GemmEx)
