// The layout and the numbers of version 1, on 64-bit systems. Lines may be added here, but never changed.

#include <assert.h>

#include "axletree.h"

#define AT(type, field, offset) static_assert(offsetof(type, field) == offset, #type "." #field " has moved")
#define FIXED(type, bytes) static_assert(sizeof(type) == bytes, #type " cannot grow")
#define GROWS(type, bytes) static_assert(sizeof(type) >= bytes, #type " has shrunk")
#define IS(name, value) static_assert(AXLETREE_##name == value, #name " has changed")

FIXED(AxletreeMessage, 1024); AT(AxletreeMessage, text, 0);

FIXED(AxletreeLayout, 80); AT(AxletreeLayout, dtype, 0); AT(AxletreeLayout, weights, 4); AT(AxletreeLayout, shape, 8);
AT(AxletreeLayout, strides, 40); AT(AxletreeLayout, offset, 72);

FIXED(AxletreeTensor, 112); AT(AxletreeTensor, layout, 0); AT(AxletreeTensor, buffer, 80); AT(AxletreeTensor, host, 88);
AT(AxletreeTensor, buffer_size, 96); AT(AxletreeTensor, read_only, 104);

GROWS(AxletreeNode, 208); AT(AxletreeNode, size, 0); AT(AxletreeNode, op, 8); AT(AxletreeNode, temporary, 12);
AT(AxletreeNode, reals, 16); AT(AxletreeNode, integers, 48); AT(AxletreeNode, inputs, 80);
AT(AxletreeNode, input_count, 88); AT(AxletreeNode, output, 96);
AT(AxletreeNode, more_reals, 208); AT(AxletreeNode, more_integers, 304);

GROWS(AxletreeProgram, 24); AT(AxletreeProgram, size, 0); AT(AxletreeProgram, nodes, 8);
AT(AxletreeProgram, node_count, 16);

GROWS(AxletreeRun, 40); AT(AxletreeRun, size, 0); AT(AxletreeRun, threads, 8); AT(AxletreeRun, is_cancelled, 16);
AT(AxletreeRun, now, 24); AT(AxletreeRun, record, 32);

FIXED(AxletreeFeature, 16); AT(AxletreeFeature, name, 0); AT(AxletreeFeature, value, 8);

GROWS(AxletreeBufferTable, 80); AT(AxletreeBufferTable, size, 0); AT(AxletreeBufferTable, release, 8);
AT(AxletreeBufferTable, write, 16); AT(AxletreeBufferTable, read, 24); AT(AxletreeBufferTable, host_memory, 32);
AT(AxletreeBufferTable, init_tensor, 40); AT(AxletreeBufferTable, reset, 48); AT(AxletreeBufferTable, fill, 56);
AT(AxletreeBufferTable, clear, 64); AT(AxletreeBufferTable, copy_from, 72);

GROWS(AxletreeBufferType, 72); AT(AxletreeBufferType, size, 0); AT(AxletreeBufferType, context, 8);
AT(AxletreeBufferType, name, 16); AT(AxletreeBufferType, alignment, 24); AT(AxletreeBufferType, max_size, 32);
AT(AxletreeBufferType, is_host, 40); AT(AxletreeBufferType, allocate, 48); AT(AxletreeBufferType, padded_size, 56);
AT(AxletreeBufferType, wrap, 64);

GROWS(AxletreeStreamTable, 64); AT(AxletreeStreamTable, size, 0); AT(AxletreeStreamTable, release, 8);
AT(AxletreeStreamTable, run, 16); AT(AxletreeStreamTable, compile, 24); AT(AxletreeStreamTable, release_executable, 32);
AT(AxletreeStreamTable, signal, 40); AT(AxletreeStreamTable, wait, 48); AT(AxletreeStreamTable, copy, 56);

GROWS(AxletreeFenceTable, 32); AT(AxletreeFenceTable, size, 0); AT(AxletreeFenceTable, release, 8);
AT(AxletreeFenceTable, wait, 16); AT(AxletreeFenceTable, poll, 24);

GROWS(AxletreeDevice, 120); AT(AxletreeDevice, size, 0); AT(AxletreeDevice, context, 8); AT(AxletreeDevice, name, 16);
AT(AxletreeDevice, description, 24); AT(AxletreeDevice, physical_id, 32); AT(AxletreeDevice, features, 40);
AT(AxletreeDevice, total_memory, 48); AT(AxletreeDevice, kind, 56); AT(AxletreeDevice, asynchronous, 60);
AT(AxletreeDevice, buffer_types, 64); AT(AxletreeDevice, supports, 72); AT(AxletreeDevice, open, 80);
AT(AxletreeDevice, free_memory, 88); AT(AxletreeDevice, pinned_buffer_type, 96); AT(AxletreeDevice, can_use, 104);
AT(AxletreeDevice, scratch_size, 112);

GROWS(AxletreeBackend, 96); AT(AxletreeBackend, size, 0); AT(AxletreeBackend, abi_major, 8);
AT(AxletreeBackend, abi_minor, 12); AT(AxletreeBackend, context, 16); AT(AxletreeBackend, name, 24);
AT(AxletreeBackend, features, 32); AT(AxletreeBackend, keep_loaded, 40); AT(AxletreeBackend, device_count, 48);
AT(AxletreeBackend, device, 56); AT(AxletreeBackend, buffer, 64); AT(AxletreeBackend, stream, 72);
AT(AxletreeBackend, fence, 80); AT(AxletreeBackend, release, 88);

IS(ABI_MAJOR, 1); IS(OK, 0); IS(FAILED, 1); IS(INVALID_INPUT, 2); IS(NOT_FOUND, 3); IS(IO, 4); IS(UNSUPPORTED, 5);
IS(OUT_OF_MEMORY, 6); IS(CANCELLED, 7); IS(BAD_INDEX, 8); IS(DEVICE_LOST, 9); IS(KIND_GPU, 1);
IS(KIND_INTEGRATED_GPU, 2); IS(KIND_CPU, 3); IS(KIND_ACCELERATOR, 4); IS(KIND_SOFTWARE, 5); IS(SUPPORT_NO, 0);
IS(SUPPORT_YES, 1); IS(SUPPORT_OFFLOAD, 2); IS(OP_COPY, 1); IS(OP_ADD, 2); IS(OP_SUB, 3); IS(OP_MUL, 4); IS(OP_DIV, 5);
IS(OP_AFFINE, 6); IS(OP_CLAMP, 7); IS(OP_RELU, 8); IS(OP_SIGMOID, 9); IS(OP_SILU, 10); IS(OP_GELU, 11); IS(OP_TANH, 12);
IS(OP_GLU_SILU, 13); IS(OP_GLU_GELU, 14); IS(OP_GLU_CLAMPED_SILU, 15); IS(OP_RMS_NORM, 16); IS(OP_LAYER_NORM, 17);
IS(OP_MATMUL, 18); IS(OP_MATMUL_ID, 19); IS(OP_ADD_ID, 20); IS(OP_GET_ROWS, 21); IS(OP_SET_ROWS, 22); IS(OP_ROPE, 23);
IS(OP_SOFTMAX, 24); IS(OP_ATTENTION, 25); IS(OP_ARGSORT, 26); IS(OP_SUM_ROWS, 27); IS(OP_PAD, 28);
