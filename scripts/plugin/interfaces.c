// Checks, on the named device, the calls of ggml's backend interfaces that running a model seldom makes.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "require.h"

enum { COLUMNS = 64, ROWS = 37, COUNT = COLUMNS * ROWS };

static ggml_backend_dev_t device;
static ggml_backend_t backend;
static struct ggml_context *context;
static float values[COUNT], result[COUNT];

// Only the CPU device can leave a node to the stock backend.
static bool is_cpu(void) { return !strcmp(ggml_backend_dev_name(device), "Axletree"); }

// A matrix of `values`, in a buffer of its own.
static struct ggml_tensor *matrix(ggml_backend_buffer_type_t type) {
    struct ggml_tensor *tensor = ggml_new_tensor_2d(context, GGML_TYPE_F32, COLUMNS, ROWS);
    REQUIRE(ggml_backend_alloc_ctx_tensors_from_buft(context, type));
    ggml_backend_tensor_set(tensor, values, 0, sizeof values);
    return tensor;
}

static bool holds(const struct ggml_tensor *tensor, const float *expected) {
    ggml_backend_tensor_get(tensor, result, 0, ggml_nbytes(tensor));
    return !memcmp(result, expected, ggml_nbytes(tensor));
}

static enum ggml_status compute(struct ggml_tensor *node) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 16, false);
    ggml_build_forward_expand(graph, node);
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        struct ggml_tensor *view = ggml_graph_node(graph, i);
        if (view->view_src && !view->buffer) ggml_backend_view_init(view);
    }
    if (!node->data) REQUIRE(ggml_backend_alloc_ctx_tensors(context, backend));
    return ggml_backend_graph_compute(backend, graph);
}

static void repacked_matrices_read_back_as_written(ggml_backend_buffer_type_t repacking) {
    struct ggml_tensor *weights = matrix(repacking), *plain = matrix(ggml_backend_dev_buffer_type(device));
    struct ggml_tensor *rows = ggml_view_2d(context, weights, COLUMNS, 3, weights->nb[1], 33 * weights->nb[1]);
    ggml_backend_view_init(rows);
    REQUIRE(holds(weights, values) && holds(rows, values + 33 * COLUMNS));

    float expected[COUNT];
    memcpy(expected, values, sizeof values);
    memset(expected + 100, 0, 400);
    ggml_backend_tensor_memset(weights, 0, 400, 400);
    ggml_backend_tensor_copy(weights, plain);
    REQUIRE(holds(plain, expected));
    ggml_backend_buffer_clear(weights->buffer, 0);
    REQUIRE(holds(weights, (float[COUNT]){0}));
    struct ggml_tensor *product = ggml_mul_mat(context, rows, plain);
    REQUIRE(ggml_backend_dev_supports_op(device, product) == is_cpu());
    REQUIRE(!is_cpu() || (compute(product) == GGML_STATUS_SUCCESS && holds(product, (float[COUNT]){0})));
}

static void a_result_may_overlap_its_input(void) {
    struct ggml_tensor *tensor = matrix(ggml_backend_dev_buffer_type(device));
    struct ggml_tensor *head = ggml_view_1d(context, tensor, COUNT - 8, 0);
    struct ggml_tensor *tail = ggml_view_1d(context, tensor, COUNT - 8, 32);
    REQUIRE(compute(ggml_cpy(context, head, tail)) == GGML_STATUS_SUCCESS && holds(tail, values));
    if (ggml_backend_buffer_is_host(tensor->buffer)) {
        ggml_backend_tensor_copy(tail, head);
        REQUIRE(holds(head, values));
    }
}

static void an_op_in_place_stays_with_its_tensor(void) {
    struct ggml_tensor *foreign = matrix(ggml_backend_cpu_buffer_type());
    REQUIRE(compute(ggml_scale_inplace(context, foreign, 2)) == (is_cpu() ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED));
    REQUIRE(ggml_backend_dev_supports_op(device, ggml_scale_inplace(context, ggml_relu(context, foreign), 2)));
    struct ggml_tensor *declined = ggml_silu_back(context, foreign, foreign);
    REQUIRE(!ggml_backend_dev_supports_op(device, ggml_scale_inplace(context, declined, 2)));
}

static void errors_are_statuses(void) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    REQUIRE(!ggml_backend_buft_alloc_buffer(type, (size_t)1 << 58));
    struct ggml_tensor *table = matrix(type), *id = ggml_new_tensor_1d(context, GGML_TYPE_I32, 1);
    REQUIRE(ggml_backend_alloc_ctx_tensors(context, backend));
    struct ggml_tensor *row = ggml_get_rows(context, table, id);
    ggml_backend_tensor_set(id, &(int32_t){ROWS}, 0, 4);
    REQUIRE(compute(row) == GGML_STATUS_FAILED);
    ggml_backend_tensor_set(id, &(int32_t){1}, 0, 4);
    REQUIRE(compute(row) == GGML_STATUS_SUCCESS && holds(row, values + COLUMNS));
    REQUIRE(is_cpu() == (compute(ggml_silu_back(context, table, table)) != GGML_STATUS_FAILED));
}

static void events_can_be_waited_for(void) {
    ggml_backend_event_t event = ggml_backend_event_new(device);
    REQUIRE(event);
    ggml_backend_event_synchronize(event);
    ggml_backend_event_record(event, backend);
    ggml_backend_event_wait(backend, event);
    ggml_backend_event_free(event);
}

// Through pageable memory, the device's pinned memory, and memory that the host has registered.
static void copies_in_the_background_arrive(ggml_backend_reg_t registry) {
    bool (*pin)(void *, size_t) = ggml_backend_reg_get_proc_address(registry, "ggml_backend_register_host_buffer");
    void (*unpin)(void *) = ggml_backend_reg_get_proc_address(registry, "ggml_backend_unregister_host_buffer");
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device), host = ggml_backend_dev_host_buffer_type(device);
    struct ggml_tensor *first = matrix(type), *second = matrix(type), *pinned = matrix(host ? host : ggml_backend_cpu_buffer_type());
    REQUIRE(pin && unpin && pin(values, sizeof values) == !!getenv("GGML_CUDA_REGISTER_HOST"));
    const char *sources[] = {(char *)values, pinned->data};
    for (int i = 0; i < 2; i++) {
        ggml_backend_buffer_clear(first->buffer, 0);
        ggml_backend_buffer_clear(second->buffer, 0);
        ggml_backend_tensor_set_async(backend, first, sources[i], 0, 7);
        ggml_backend_tensor_set_async(backend, first, sources[i] + 7, 7, sizeof values - 7);
        ggml_backend_tensor_copy_async(backend, backend, first, second);
        ggml_backend_synchronize(backend);
        void *destination = i ? pinned->data : result;
        memset(destination, 0, sizeof values);
        ggml_backend_tensor_get_async(backend, second, destination, 0, sizeof values);
        ggml_backend_synchronize(backend);
        REQUIRE(!memcmp(destination, values, sizeof values));
    }
    unpin(values);
}

// The file is sparse. Its first two matrices share a page, and the last lies beyond the reach of any one buffer.
static void a_mapped_file_may_exceed_the_largest_buffer(void) {
    size_t largest = ggml_backend_buft_get_max_size(ggml_backend_dev_buffer_type(device));
    size_t starts[] = {32, 32 + sizeof values, largest + 64}, size = starts[2] + sizeof values;
    FILE *file = tmpfile();
    for (int i = 0; i < 3; i++) REQUIRE(file && pwrite(fileno(file), values, sizeof values, starts[i]) == sizeof values);
    char *mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, fileno(file), 0);
    ggml_backend_buffer_t buffer = ggml_backend_dev_buffer_from_host_ptr(device, mapped, size, sizeof values);
    REQUIRE(mapped != MAP_FAILED && buffer);
    for (int i = 0; i < 3; i++) {
        struct ggml_tensor *tensor = ggml_new_tensor_2d(context, GGML_TYPE_F32, COLUMNS, ROWS);
        REQUIRE(ggml_backend_tensor_alloc(buffer, tensor, mapped + starts[i]) == GGML_STATUS_SUCCESS);
        struct ggml_tensor *copy = ggml_relu(context, tensor);
        REQUIRE(compute(copy) == GGML_STATUS_SUCCESS && holds(copy, values));
    }
    ggml_backend_buffer_free(buffer);
    REQUIRE(munmap(mapped, size) == 0 && fclose(file) == 0 && puts("mapped a file") >= 0);
}

int main(int argc, char **argv) {
    ggml_backend_load_all();
    size_t registries = ggml_backend_reg_count();
    REQUIRE(argc == 2 && ggml_backend_load(getenv("GGML_BACKEND_PATH")) == ggml_backend_reg_get(registries - 1));
    REQUIRE((device = ggml_backend_dev_by_name(argv[1])) && (backend = ggml_backend_dev_init(device, NULL)));
    struct ggml_backend_dev_props properties;
    ggml_backend_dev_get_props(device, &properties);
    REQUIRE(properties.type == (is_cpu() ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU));
    REQUIRE(properties.caps.events && properties.memory_free > 0 && properties.memory_free <= properties.memory_total);
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(device);
    ggml_backend_get_features_t features = ggml_backend_reg_get_proc_address(registry, "ggml_backend_get_features");
    ggml_backend_dev_get_extra_bufts_t extra = ggml_backend_reg_get_proc_address(registry, "ggml_backend_dev_get_extra_bufts");
    REQUIRE(features && (!is_cpu() || features(registry)->name) && extra && extra(device)[0] && !extra(device)[1]);

    for (int i = 0; i < COUNT; i++) values[i] = i + 0.5f;
    context = ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
    a_result_may_overlap_its_input();
    an_op_in_place_stays_with_its_tensor();
    errors_are_statuses();
    copies_in_the_background_arrive(registry);
    repacked_matrices_read_back_as_written(extra(device)[0]);
    if (properties.caps.buffer_from_host_ptr && !is_cpu()) a_mapped_file_may_exceed_the_largest_buffer();
    events_can_be_waited_for();
    ggml_backend_free(backend);
    return 0;
}
