// Stands in for libggml-rpc where a build has none. Each server's device is ggml's CPU behind memory that Axletree
// cannot address. Nothing is sent: the socket only shows whether the server is alive, and if it is not, ggml aborts
// on another thread, as the real backend's does.
#include <arpa/inet.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Word offsets in ggml's objects. A registry's table follows its API version.
enum { REG_NAME = 1, REG_COUNT, REG_DEVICE, REG_FUNCTION, REG_CONTEXT, REG_WORDS };
enum { DEVICE_NAME = 0, DEVICE_PROPERTIES = 4, DEVICE_MEMORY_TYPE = 6, DEVICE_CONTEXT = 16, DEVICE_WORDS };
enum { MEMORY_ALLOCATE = 1, MEMORY_WORDS = 8, BUFFER_READ = 5 };

struct server {
    void *memory[MEMORY_WORDS + 2], *device[DEVICE_WORDS], *registry[REG_WORDS];
    char name[16];
    int socket;
};

static void (*cpu_read)(void *, const void *, void *, size_t, size_t);

static void *give_up(void *unused) { GGML_ABORT("Remote RPC server crashed or returned malformed response"); }

static void read_tensor(ggml_backend_buffer_t buffer, const void *tensor, void *data, size_t offset, size_t size) {
    struct server *server = (struct server *)ggml_backend_buffer_get_type(buffer);
    pthread_t thread;
    if (poll(&(struct pollfd){server->socket, POLLIN}, 1, 0) > 0 && !pthread_create(&thread, NULL, give_up, NULL)) {
        pthread_join(thread, NULL);
    }
    cpu_read(buffer, tensor, data, offset, size);
}

static void *allocate(void *memory, size_t size) {
    void *(*cpu_allocate)(void *, size_t) = ((void **)ggml_backend_cpu_buffer_type())[MEMORY_ALLOCATE];
    void **buffer = cpu_allocate(memory, size);
    if (buffer) {
        cpu_read = buffer[BUFFER_READ];
        buffer[BUFFER_READ] = read_tensor;
    }
    return buffer;
}

static struct server *server_of(void **device) { return (struct server *)(device - MEMORY_WORDS - 2); }
static const char *device_name(void **device) { return server_of(device)->name; }
static void *device_memory(void **device) { return server_of(device)->memory; }

static void device_properties(void **device, struct ggml_backend_dev_props *properties) {
    ggml_backend_dev_get_props(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), properties);
    properties->name = device_name(device);
    properties->type = GGML_BACKEND_DEVICE_TYPE_GPU;
}

static const char *registry_name(void) { return "RPC"; }
static size_t device_count(void **registry) { return registry[REG_CONTEXT] != NULL; }
static void *device_at(void **registry) { return registry[REG_CONTEXT]; }
void *ggml_backend_rpc_reg(void);

static void *add_server(const char *endpoint) {
    static int count;
    char host[16];
    unsigned short port;
    if (sscanf(endpoint, "%15[^:]:%hu", host, &port) != 2) return NULL;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(host)}};
    struct server *server = calloc(1, sizeof *server);
    server->socket = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(server->socket, (struct sockaddr *)&address, sizeof address)) return NULL;
    snprintf(server->name, sizeof server->name, "RPC%d", count++);

    size_t memory_words = *(int *)ggml_backend_cpu_reg() == 2 ? MEMORY_WORDS : MEMORY_WORDS + 2;
    memcpy(server->memory, ggml_backend_cpu_buffer_type(), memory_words * sizeof(void *));
    server->memory[MEMORY_ALLOCATE] = allocate;
    memcpy(server->device, ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), sizeof server->device);
    server->device[DEVICE_NAME] = device_name;
    server->device[DEVICE_PROPERTIES] = device_properties;
    server->device[DEVICE_MEMORY_TYPE] = device_memory;
    memcpy(server->registry, ggml_backend_rpc_reg(), sizeof server->registry);
    server->registry[REG_CONTEXT] = server->device;
    return server->registry;
}

static void *function(void *registry, const char *name) {
    return strcmp(name, "ggml_backend_rpc_add_server") ? NULL : add_server;
}

void *ggml_backend_rpc_reg(void) {
    static void *registry[REG_WORDS] = {NULL, registry_name, device_count, device_at, function};
    memcpy(registry, ggml_backend_cpu_reg(), sizeof(int));
    return registry;
}
