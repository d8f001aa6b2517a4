// A plugin with memory and no ops, whose versions and misdeeds the tests choose with -D.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "axletree.h"

#ifndef NAME
#define NAME "Acme"
#endif
#ifndef MAJOR
#define MAJOR AXLETREE_ABI_MAJOR
#endif
#ifndef MINOR
#define MINOR AXLETREE_ABI_MINOR
#endif
#ifndef ID
#define ID NULL
#endif
#ifndef ON_LOAD
#define ON_LOAD
#endif
#ifndef ON_INIT
#define ON_INIT
#endif

// With SHORT, a table ends before this field. The fields from there on hold traps.
#ifdef SHORT
#define SIZE(type, field) offsetof(type, field)
#define TRAP (void *)abort
#else
#define SIZE(type, field) sizeof(type)
#define TRAP NULL
#endif

static void note(const char *event) {
#ifdef LOG
    FILE *log = fopen(LOG, "a");
    if (!log) return;
    fprintf(log, "%s ", event);
    fclose(log);
#endif
}

__attribute__((constructor)) static void load(void) {
    note("load");
    ON_LOAD;
}

__attribute__((destructor)) static void unload(void) {
    note("unload");
}

static AxletreeStatus allocate(void *context, size_t len, void **buffer, AxletreeMessage *error) {
    note("allocate");
    return (*buffer = calloc(len ? len : 1, 1)) ? AXLETREE_OK : AXLETREE_OUT_OF_MEMORY;
}

static AxletreeStatus put(void *to, const AxletreeLayout *at, size_t skip, const uint8_t *from, size_t len,
                          AxletreeMessage *error) {
    return memcpy((char *)to + at->offset + skip, from, len), AXLETREE_OK;
}

static AxletreeStatus get(void *from, const AxletreeLayout *at, size_t skip, uint8_t *to, size_t len,
                          AxletreeMessage *error) {
    return memcpy(to, (char *)from + at->offset + skip, len), AXLETREE_OK;
}

static uint32_t supports(void *context, const AxletreeNode *node, AxletreeMessage *reason) {
    return AXLETREE_SUPPORT_NO;
}

static AxletreeStatus run(void *stream, void *executable, const AxletreeProgram *program, const AxletreeRun *run,
                          AxletreeMessage *error) {
    return AXLETREE_OK;
}

static AxletreeBufferType memory = {
    SIZE(AxletreeBufferType, padded_size), .name = NAME, .allocate = allocate, .padded_size = TRAP, .wrap = TRAP,
};
static const AxletreeBufferType *memories[] = {&memory, NULL};
static AxletreeDevice device = {
    SIZE(AxletreeDevice, open), .name = NAME "0", .physical_id = ID, .kind = AXLETREE_KIND_GPU,
    .buffer_types = memories, .supports = supports, .open = TRAP, .free_memory = TRAP, .pinned_buffer_type = TRAP,
    .can_use = TRAP, .scratch_size = TRAP,
};
static AxletreeBufferTable buffers = {
    SIZE(AxletreeBufferTable, host_memory), free, put, get, TRAP, TRAP, TRAP, TRAP, TRAP, TRAP,
};
static AxletreeStreamTable streams = {SIZE(AxletreeStreamTable, compile), NULL, run, TRAP, TRAP, TRAP, TRAP, TRAP};

static size_t count(void *context) {
    return 2;
}

static AxletreeStatus find(void *context, size_t index, const AxletreeDevice **found, AxletreeMessage *error) {
    *found = &device;
    strcpy(error->text, "the second card has no power");
    return index == 0 ? AXLETREE_OK : AXLETREE_DEVICE_LOST;
}

static void release(void *context) {
    note("release");
}

static struct {
    AxletreeBackend backend;
    void *later[4];
} table = {
    {SIZE(AxletreeBackend, fence), MAJOR, MINOR, .name = NAME, .device_count = count, .device = find,
     .buffer = &buffers, .stream = &streams, .fence = TRAP, .release = release},
    {abort, abort, abort, abort},
};

#ifdef SCORE
uint32_t axletree_backend_score(void) {
    return SCORE;
}
#endif

const AxletreeBackend *axletree_backend_init(uint32_t major, uint32_t minor, AxletreeMessage *error) {
    note("init");
    ON_INIT;
    return &table.backend;
}
