// A complete Axletree backend in plain C: one device that adds, multiplies, normalizes, and takes matrix products with
// F32 or Q8_0 weights. The scheduler sends every other node elsewhere.
//
//     cc -O2 -shared -fPIC -I crates/axletree-abi/include examples/c-backend/plain.c -o libaxletree-plain.so -lm

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "axletree.h"

// Memory. A buffer is just its bytes; real hardware would hold a device pointer.

static AxletreeStatus allocate(void *context, size_t len, void **buffer, AxletreeMessage *error) {
    *buffer = calloc(len ? len : 1, 1);
    if (*buffer) return AXLETREE_OK;
    snprintf(error->text, sizeof error->text, "cannot allocate %zu bytes", len);
    return AXLETREE_OUT_OF_MEMORY;
}

static AxletreeStatus store(void *buffer, const AxletreeLayout *tensor, size_t offset, const uint8_t *data, size_t len,
                            AxletreeMessage *error) {
    memcpy((uint8_t *)buffer + tensor->offset + offset, data, len);
    return AXLETREE_OK;
}

static AxletreeStatus fetch(void *buffer, const AxletreeLayout *tensor, size_t offset, uint8_t *data, size_t len,
                            AxletreeMessage *error) {
    memcpy(data, (uint8_t *)buffer + tensor->offset + offset, len);
    return AXLETREE_OK;
}

// Kernels. Each works out one row of the result, whose indices in the three outer dimensions are `at`.

typedef void Kernel(const AxletreeNode *node, const size_t at[3], float *result);

// Taking each index modulo its extent is what makes an input broadcast.
static void *row(const AxletreeTensor *tensor, const size_t at[3]) {
    size_t offset = tensor->layout.offset;
    for (int axis = 1; axis < 4; axis++) {
        offset += at[axis - 1] % tensor->layout.shape[axis] * tensor->layout.strides[axis];
    }
    return (uint8_t *)tensor->buffer + offset;
}

static void arithmetic(const AxletreeNode *node, const size_t at[3], float *result) {
    const float *a = row(&node->inputs[0], at), *b = row(&node->inputs[1], at);
    for (size_t i = 0; i < node->output.layout.shape[0]; i++) {
        float other = b[i % node->inputs[1].layout.shape[0]];
        result[i] = node->op == AXLETREE_OP_ADD ? a[i] + other : a[i] * other;
    }
}

static void rms_norm(const AxletreeNode *node, const size_t at[3], float *result) {
    const float *x = row(&node->inputs[0], at);
    size_t len = node->output.layout.shape[0];
    double squares = 0;
    for (size_t i = 0; i < len; i++) squares += (double)x[i] * x[i];
    double scale = 1 / sqrt(squares / len + node->reals[0]);
    for (size_t i = 0; i < len; i++) result[i] = x[i] * scale;
}

// A block of Q8_0 is an F16 scale and 32 signed bytes.
static double dot_q8_0(const uint8_t *block, const float *x) {
    int exponent = block[1] >> 2 & 31, fraction = (block[1] & 3) << 8 | block[0];
    double scale = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24), sum = 0;
    for (int i = 0; i < 32; i++) sum += (int8_t)block[2 + i] * (double)x[i];
    return block[1] & 128 ? -scale * sum : scale * sum;
}

static void matmul(const AxletreeNode *node, const size_t at[3], float *result) {
    const AxletreeTensor *matrix = &node->inputs[0];
    const float *x = row(&node->inputs[1], at);
    size_t len = matrix->layout.shape[0];
    for (size_t m = 0; m < matrix->layout.shape[1]; m++) {
        const void *w = row(matrix, (size_t[3]){m, 0, 0});
        double sum = 0;
        if (matrix->layout.dtype == AXLETREE_TYPE_Q8_0) {
            for (size_t i = 0; i < len; i += 32) sum += dot_q8_0((const uint8_t *)w + i / 32 * 34, x + i);
        } else {
            for (size_t i = 0; i < len; i++) sum += (double)((const float *)w)[i] * x[i];
        }
        result[m] = sum;
    }
}

static Kernel *kernel_for(uint32_t op) {
    switch (op) {
        case AXLETREE_OP_ADD:
        case AXLETREE_OP_MUL: return arithmetic;
        case AXLETREE_OP_RMS_NORM: return rms_norm;
        case AXLETREE_OP_MATMUL: return matmul;
        default: return NULL;
    }
}

// The device.

static bool has_f32_rows(const AxletreeLayout *layout) {
    return layout->dtype == AXLETREE_TYPE_F32 && layout->strides[0] == sizeof(float);
}

static const char *refusal(const AxletreeNode *node) {
    if (!kernel_for(node->op)) return "it has no kernel for this op";
    const AxletreeLayout *first = &node->inputs[0].layout;
    bool is_product = node->op == AXLETREE_OP_MATMUL;
    if (is_product && first->shape[2] * first->shape[3] != 1) return "it multiplies by one matrix, not a stack";
    bool known = has_f32_rows(first) || (is_product && first->dtype == AXLETREE_TYPE_Q8_0);
    for (size_t i = 1; i < node->input_count; i++) known = known && has_f32_rows(&node->inputs[i].layout);
    return known && has_f32_rows(&node->output.layout) ? NULL : "it takes only contiguous F32 rows, and Q8_0 weights";
}

static uint32_t supports(void *context, const AxletreeNode *node, AxletreeMessage *reason) {
    const char *why = refusal(node);
    if (!why) return AXLETREE_SUPPORT_YES;
    snprintf(reason->text, sizeof reason->text, "%s", why);
    return AXLETREE_SUPPORT_NO;
}

// It finishes before returning, so it needs no fences.
static AxletreeStatus run(void *stream, void *executable, const AxletreeProgram *program, const AxletreeRun *settings,
                          AxletreeMessage *error) {
    for (size_t index = 0; index < program->node_count; index++) {
        if (settings->is_cancelled(settings)) return AXLETREE_CANCELLED;
        const AxletreeNode *node = program->nodes[index];
        const size_t *shape = node->output.layout.shape;
        size_t rows = shape[0] ? shape[1] * shape[2] * shape[3] : 0;
        uint64_t start = settings->record ? settings->now() : 0;
        for (size_t i = 0; i < rows; i++) {
            size_t at[3] = {i % shape[1], i / shape[1] % shape[2], i / shape[1] / shape[2]};
            kernel_for(node->op)(node, at, row(&node->output, at));
        }
        if (settings->record) settings->record(settings, index, 1, start, settings->now());
    }
    return AXLETREE_OK;
}

// The tables. What is left out is zero, which means absent.

static const AxletreeBufferType memory = {.size = sizeof memory, .name = "Plain0", .allocate = allocate};
static const AxletreeBufferType *const memories[] = {&memory, NULL};

static const AxletreeDevice device = {
    .size = sizeof device,
    .name = "Plain0",
    .description = "loops in plain C",
    .kind = AXLETREE_KIND_ACCELERATOR,
    .buffer_types = memories,
    .supports = supports,
};

static size_t device_count(void *context) {
    return 1;
}

static AxletreeStatus device_at(void *context, size_t index, const AxletreeDevice **found, AxletreeMessage *error) {
    *found = &device;
    return AXLETREE_OK;
}

static const AxletreeBufferTable buffers = {.size = sizeof buffers, .release = free, .write = store, .read = fetch};
static const AxletreeStreamTable streams = {.size = sizeof streams, .run = run};

static const AxletreeBackend backend = {
    .size = sizeof backend,
    .abi_major = AXLETREE_ABI_MAJOR,
    .abi_minor = AXLETREE_ABI_MINOR,
    .name = "Plain",
    .device_count = device_count,
    .device = device_at,
    .buffer = &buffers,
    .stream = &streams,
};

const AxletreeBackend *axletree_backend_init(uint32_t host_major, uint32_t host_minor, AxletreeMessage *error) {
    return &backend;
}
