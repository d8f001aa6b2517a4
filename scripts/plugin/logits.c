// Runs a model in libllama and writes rows of logits or embeddings: each a 32-bit count and that many floats.
//
//     logits MODEL OUTPUT [devices=A,B] [layers=N] [mmap=0] [flash=0] [cache=TYPE] [lora=FILE] [scenario=NAME]
//         [experts=DEVICE] [split=row] [shares=N] [prompt=N] [steps=N] [overwrite=FILE] [blas=0] [hold=1]
//
// With devices=any, llama.cpp chooses. With shares=N, the first N devices get equal shares.
#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "require.h"

enum { SEQUENCES = 4 };

static char **arguments;
static FILE *output;
static struct llama_context *context;
static struct llama_batch batch;
static int vocabulary, width, prompt, steps;

static const char *option(const char *name, const char *otherwise) {
    size_t length = strlen(name);
    for (char **argument = arguments; *argument; argument++)
        if (!strncmp(*argument, name, length) && (*argument)[length] == '=') return *argument + length + 1;
    return otherwise;
}

static bool scenario(const char *name) { return !strcmp(option("scenario", "generate"), name); }

static void write_row(const float *values, int32_t count) {
    REQUIRE(values && fwrite(&count, 4, 1, output) == 1 && fwrite(values, 4, count, output) == (size_t)count);
}

// Adds made-up tokens to the batch, asking for the outputs of the last `wanted`.
static void add(int sequence, int start, int count, int wanted) {
    for (int position = start; position < start + count; position++) {
        int i = batch.n_tokens++;
        batch.token[i] = 4 + (position * position * 7 + position * 13 + sequence * 101) % (vocabulary - 4);
        batch.pos[i] = position;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = sequence;
        batch.logits[i] = position >= start + count - wanted;
    }
}

static int run(void) {
    int status = llama_decode(context, batch);
    for (int i = 0; !status && i < batch.n_tokens; i++) {
        if (!batch.logits[i]) continue;
        if (scenario("embed")) write_row(llama_get_embeddings_seq(context, batch.seq_id[i][0]), width);
        else write_row(llama_get_logits_ith(context, i), vocabulary);
    }
    batch.n_tokens = 0;
    return status;
}

static void step(int sequences, int start) {
    for (int position = start; position < start + steps; position++) {
        for (int sequence = 0; sequence < sequences; sequence++) add(sequence, position, 1, 1);
        REQUIRE(run() == 0);
    }
}

static void restore_after_clearing(void) {
    size_t size = llama_state_get_size(context);
    uint8_t *state = malloc(size);
    REQUIRE(state && (size = llama_state_get_data(context, state, size)));
    llama_memory_clear(llama_get_memory(context), true);
    REQUIRE(llama_state_set_data(context, state, size) == size);
    free(state);
}

static bool abort_soon(void *calls) { return ++*(int *)calls > 3; }

// Stops at each product to read its input, as llama-imatrix does.
static bool inspect(struct ggml_tensor *node, bool ask, void *unused) {
    (void)unused;
    if (ask) return node->op == GGML_OP_MUL_MAT && !strncmp(node->src[0]->name, "blk.", 4) && !ggml_is_empty(node);
    float *values = malloc(ggml_nbytes(node->src[1]));
    REQUIRE(values && ggml_is_contiguous(node->src[1]));
    ggml_backend_tensor_get(node->src[1], values, 0, ggml_nbytes(node->src[1]));
    write_row(values, ggml_nelements(node->src[1]));
    free(values);
    return true;
}

static void play(void) {
    llama_memory_t memory = llama_get_memory(context);
    if (scenario("embed")) {
        for (int sequence = 0; sequence < SEQUENCES; sequence++) add(sequence, 0, 3 + 3 * sequence, 3 + 3 * sequence);
        REQUIRE(run() == 0);
        return;
    }
    if (scenario("abort") || scenario("fail")) {
        int calls = 0;
        if (scenario("abort")) llama_set_abort_callback(context, abort_soon, &calls);
        add(0, 0, prompt, 1);
        int status = run();
        REQUIRE(scenario("abort") ? status == 2 : status < 0);
        llama_set_abort_callback(context, NULL, NULL);
        llama_memory_clear(memory, false);
    }
    if (scenario("fail-late")) {
        // The failure is found after its call has returned, so it spoils the logits and is the next call's status.
        add(0, 0, prompt, 1);
        REQUIRE(llama_decode(context, batch) == 0 && isnan(llama_get_logits_ith(context, -1)[0]));
        llama_memory_clear(memory, false);
        REQUIRE(run() < 0);
        llama_memory_clear(memory, false);
    }
    int sequences = scenario("streams") || scenario("unified") ? SEQUENCES : 1;
    for (int sequence = 0; sequence < sequences; sequence++) add(sequence, 0, prompt, 5);
    REQUIRE(run() == 0);
    if (scenario("state")) restore_after_clearing();
    if (scenario("shift")) {
        REQUIRE(llama_memory_seq_rm(memory, 0, 4, 24));
        llama_memory_seq_add(memory, 0, 24, prompt, -20);
    }
    step(sequences, scenario("shift") ? prompt - 20 : prompt);
}

static struct llama_model *load(const char *path) {
    static ggml_backend_dev_t devices[8];
    char *names = strdup(option("devices", ""));
    int count = 0;
    bool is_any = !strcmp(names, "any");
    for (char *name = strtok(names, ","); name && !is_any && count < 7; name = strtok(NULL, ","))
        REQUIRE((devices[count++] = ggml_backend_dev_by_name(name)));
    free(names);
    struct llama_model_params parameters = llama_model_default_params();
    parameters.devices = is_any ? NULL : devices;
    if (option("split", NULL)) parameters.split_mode = LLAMA_SPLIT_MODE_ROW;
    parameters.n_gpu_layers = atoi(option("layers", "99"));
    static float shares[128];
    for (int i = 0; i < atoi(option("shares", option("experts", NULL) ? "1" : "0")); i++) shares[i] = 1;
    parameters.tensor_split = shares;
    if (option("experts", NULL)) {
        // As -ts 1,0 -ot exps=DEVICE.
        static struct llama_model_tensor_buft_override overrides[2] = {{.pattern = "exps"}};
        overrides[0].buft = ggml_backend_dev_buffer_type(ggml_backend_dev_by_name(option("experts", NULL)));
        parameters.tensor_buft_overrides = overrides;
    }
#ifdef HAS_LLAMA_LOAD_MODE
    parameters.load_mode = atoi(option("mmap", "1")) ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
#else
    parameters.use_mmap = atoi(option("mmap", "1"));
#endif
    return llama_model_load_from_file(path, parameters);
}

// Only a model that runs from its mapped file sees the change.
static void overwrite(const char *path, const char *with) {
    FILE *to = fopen(path, "r+b"), *from = fopen(with, "rb");
    REQUIRE(to && from);
    for (int byte; (byte = getc(from)) != EOF;) putc(byte, to);
    REQUIRE(fclose(to) == 0 && fclose(from) == 0);
}

static struct llama_context *open_context(struct llama_model *model) {
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = parameters.n_batch = 256;
    // The prompt takes two graphs, the first with no outputs.
    parameters.n_ubatch = 32;
    parameters.n_threads = parameters.n_threads_batch = 2;
    parameters.n_seq_max = scenario("streams") || scenario("unified") || scenario("embed") ? SEQUENCES : 1;
    parameters.kv_unified = scenario("unified") || scenario("embed");
    parameters.flash_attn_type = atoi(option("flash", "1")) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    int type = 0;
    while (type < GGML_TYPE_COUNT && strcmp(ggml_type_name(type), option("cache", "f16"))) type++;
    REQUIRE(type < GGML_TYPE_COUNT);
    parameters.type_k = parameters.type_v = type;
    parameters.embeddings = scenario("embed");
    if (scenario("embed")) parameters.pooling_type = LLAMA_POOLING_TYPE_MEAN;
    if (scenario("inspect")) parameters.cb_eval = inspect;
    return llama_init_from_model(model, parameters);
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 3 && (output = fopen(argv[2], "wb")));
    arguments = argv + 3;
    ggml_backend_load_all();
    // llama.cpp pipelines nothing beside its BLAS backend, which has no events.
    ggml_backend_reg_t blas = ggml_backend_reg_by_name("BLAS");
    if (blas && !atoi(option("blas", "1"))) ggml_backend_unload(blas);
    llama_backend_init();
    struct llama_model *model = load(argv[1]);
    REQUIRE(model && (context = open_context(model)));
    if (option("overwrite", NULL)) overwrite(argv[1], option("overwrite", NULL));
    prompt = atoi(option("prompt", "45"));
    steps = atoi(option("steps", "6"));
    vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    width = llama_model_n_embd(model);
    if (option("lora", NULL)) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, option("lora", NULL));
        float scale = 1;
#ifdef HAS_LLAMA_SET_ADAPTERS_LORA
        REQUIRE(adapter && llama_set_adapters_lora(context, &adapter, 1, &scale) == 0);
#else
        REQUIRE(adapter && llama_set_adapter_lora(context, adapter, scale) == 0);
#endif
    }
    batch = llama_batch_init(256, 0, 1);
    play();
    // Whoever wants to look at the process has until standard input ends.
    if (option("hold", NULL)) REQUIRE(puts("ready") >= 0 && fflush(stdout) == 0 && getchar() == EOF);
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return fclose(output) != 0;
}
