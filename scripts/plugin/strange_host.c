// A ggml whose buffer table has a size that none has had. Exits with 0 if the plugin declines it.
#include <dlfcn.h>
#include <stddef.h>

size_t ggml_backend_buffer_get_size(const size_t *buffer) { return buffer[12 + 2]; }

int main(int argc, char **argv) {
    void *plugin = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
    void *(*init)(void) = plugin ? (void *(*)(void))dlsym(plugin, "ggml_backend_init") : NULL;
    return !init || init() != NULL;
}
