// A stand-in for the CUDA, HIP and MUSA drivers. It has several devices with memory that the host cannot address,
// streams that do nothing until they are waited for, and faults that tests can ask for. PTX is interpreted; for any
// other module, it runs the kernels that were built into it from the same source.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <set>

#include "ptx.h"
#include "state.h"

std::recursive_mutex mutex;
std::map<std::string, long long> values = {
    {"devices", 2},           {"version", 12040},  {"hip_version", 60342134},
    {"capability", 90},       {"warp_size", 32},   {"multiprocessors", 3},
    {"shared_bytes", 101376}, {"memory", 1 << 30}, {"full_device", -1},
    {"broken_device", -1},    {"error", 1},        {"chip", 0x90a},
};

namespace {

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600
};
enum { ILLEGAL_ADDRESS = 700, OUT_OF_RESOURCES = 701, NOT_REGISTERED = 713, CAPTURE_UNSUPPORTED = 900 };

thread_local std::vector<int> contexts;
std::set<void*> pinned;
std::string last_fault;
// Text to replace in PTX, and what with.
std::map<std::string, std::string> planted;

struct Event {
    std::shared_ptr<Queue> queue;
    size_t position;
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct Function {
    std::string name;
    int device;
    long long shared_limit;
    // Without a program, it only describes the built-in kernel.
    ptx::Kernel kernel;
};

struct Module {
    std::string image;
    std::deque<Function> functions;
};

long long& of_device(const char* name, int device) { return values[name + std::to_string(device)]; }

int drain(Queue& queue, size_t position) {
    long long& lost = of_device("lost", queue.device);
    for (; queue.finished < position; queue.finished++) {
        Task task = std::move(queue.tasks.front());
        queue.tasks.pop_front();
        if (!lost) lost = task();
    }
    return lost;
}

size_t end_of(const Queue& queue) { return queue.finished + queue.tasks.size(); }

template <class T>
int create(T** handle, T value) {
    values["objects"]++;
    *handle = new T(std::move(value));
    return 0;
}

template <class T>
int destroy(T* handle) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    values["objects"]--;
    delete handle;
    return 0;
}

int move_bytes(void* to, const void* from, size_t len) {
    return to && from ? memmove(to, from, len), 0 : ILLEGAL_ADDRESS;
}

template <class Work>
int report(const std::string& kernel, Work work) try {
    return work(), 0;
} catch (const ptx::Fault& fault) {
    last_fault = kernel + ": " + fault.message;
    if (!values["quiet"]) fprintf(stderr, "stand-in: %s\n", last_fault.c_str());
    return fault.code;
}

}  // namespace

int begin_call(const char* name, bool needs_context) {
    values[std::string("calls:") + name]++;
    if (needs_context && contexts.empty()) return INVALID_CONTEXT;
    if (needs_context && of_device("lost", contexts.back())) return of_device("lost", contexts.back());
    // A count of n fails the nth call from now, and -1 every call.
    long long& countdown = values[std::string("fail:") + name];
    return countdown == -1 || (countdown > 0 && --countdown == 0) ? values["error"] : 0;
}

int enqueue(Stream stream, Task task) {
    if (!stream || contexts.empty() || (*stream)->device != contexts.back()) return INVALID_HANDLE;
    (*stream)->capture ? (*stream)->capture->push_back(task) : (*stream)->tasks.push_back(task);
    return 0;
}

extern "C" {

[[gnu::visibility("default")]] long long stand_in_get(const char* name) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    return values[name];
}

[[gnu::visibility("default")]] void stand_in_set(const char* name, long long value) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    values[name] = value;
}

[[gnu::visibility("default")]] const char* stand_in_fault() { return last_fault.c_str(); }

[[gnu::visibility("default")]] void stand_in_plant(const char* text, const char* replacement) {
    planted[text] = replacement;
}

int init(unsigned) {
    CALL(false);
    return values["devices"] ? 0 : 100;
}
int version(int* result) {
    CALL(false);
    *result = values["version"];
    return 0;
}
int hip_version(int* result) {
    CALL(false);
    *result = values["hip_version"];
    return 0;
}
int error_string(int code, const char** text) {
    *text = code == OUT_OF_MEMORY ? "out of memory" : "stand-in error";
    return 0;
}
int device_count(int* count) {
    CALL(false);
    *count = values["devices"];
    return 0;
}
int get_device(int* device, int index) {
    CALL(false);
    *device = index;
    return 0;
}
int device_name(char* text, int len, int) {
    CALL(false);
    snprintf(text, len, "Stand-in GPU");
    return 0;
}
int device_address(char* text, int len, int device) {
    CALL(false);
    snprintf(text, len, "0000:%02X:00.0", 10 + device);
    return 0;
}
int device_memory(size_t* bytes, int) {
    CALL(false);
    *bytes = values["memory"];
    return 0;
}
int hip_properties(char* properties, int) {
    CALL(false);
    sprintf(properties + 1160, "gfx%llx:xnack-", values["chip"]);
    return 0;
}
int can_access_peer(int* result, int, int) {
    CALL(false);
    *result = 1;
    return 0;
}
int enable_peer_device(int device, unsigned) {
    CALL(true);
    return device == contexts.back() ? INVALID_DEVICE : 0;
}
int enable_peer(intptr_t context, unsigned flags) { return enable_peer_device(context - 1, flags); }

int device_attribute(int* result, int id, int) {
    CALL(false);
    std::map<int, long long> known = {
        {10, values["warp_size"]},       {16, values["multiprocessors"]}, {18, 0},
        {75, values["capability"] / 10}, {76, values["capability"] % 10}, {97, values["shared_bytes"]}};
    *result = known.count(id) ? known[id] : -1;
    return *result < 0 ? INVALID_VALUE : 0;
}

int hip_attribute(int* result, int id, int device) {
    return device_attribute(result, std::map<int, int>{{87, 10}, {63, 16}, {16, 18}, {23, 75}, {61, 76}, {74, 97}}[id],
                            device);
}

int retain_context(intptr_t* context, int device) {
    CALL(false);
    if (device == values["full_device"]) return OUT_OF_MEMORY;
    values["objects"]++, of_device("contexts", device)++;
    *context = device + 1;
    return 0;
}

int release_context(int device) {
    CALL(false);
    values["objects"]--, of_device("contexts", device)--;
    return 0;
}
int push_context(intptr_t context) {
    contexts.push_back(context - 1);
    return 0;
}
int pop_context(intptr_t* context) {
    *context = contexts.back() + 1;
    contexts.pop_back();
    return 0;
}

// In HIP, each thread has a current device, which is the first until it is set.
int current_device(int* device) {
    if (contexts.empty()) contexts = {0};
    *device = contexts.back();
    return 0;
}
int set_device(int device) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    contexts = {device}, values["current_device"] = device;
    return 0;
}

int memory_info(size_t* free, size_t* total) {
    CALL(true);
    *total = values["memory"], *free = *total - of_device("bytes", contexts.back());
    return 0;
}

int allocate(uint64_t* address, size_t size) {
    CALL(true);
    long long &used = of_device("bytes", contexts.back()), &peak = of_device("peak", contexts.back());
    if (size == 0) return INVALID_VALUE;
    if (size > (size_t)(values["memory"] - used)) return OUT_OF_MEMORY;
    peak = std::max(peak, used += size), values["objects"]++;
    *address = (uint64_t)simt::allocations.size() << simt::OFFSET_BITS;
    simt::allocations.push_back({(char*)memset(new char[size], 0xff, size), size, contexts.back()});
    return 0;
}

int release(uint64_t address) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    simt::Allocation& allocation = simt::allocations.at(address >> simt::OFFSET_BITS);
    of_device("bytes", allocation.device) -= allocation.size, values["objects"]--;
    delete[] allocation.bytes;
    allocation = {};
    return 0;
}

int pin(void* start, size_t, unsigned) {
    CALL(true);
    values["objects"]++;
    return pinned.insert(start).second ? 0 : 712;
}

int unpin(void* start) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    values["objects"]--;
    return pinned.erase(start) ? 0 : NOT_REGISTERED;
}

int upload(uint64_t to, const void* from, size_t len, Stream stream) {
    CALL(true);
    return enqueue(stream, [=] { return move_bytes(simt::find(to, len), from, len); });
}

int download(void* to, uint64_t from, size_t len, Stream stream) {
    CALL(true);
    return enqueue(stream, [=] { return move_bytes(to, simt::find(from, len), len); });
}

int copy(uint64_t to, uint64_t from, size_t len, Stream stream) {
    CALL(true);
    if (simt::allocations.at(to >> simt::OFFSET_BITS).device !=
        simt::allocations.at(from >> simt::OFFSET_BITS).device) {
        values["peer_copies"]++;
        if (values["drop_peer_copies"]) return 0;
    }
    return enqueue(stream, [=] { return move_bytes(simt::find(to, len), simt::find(from, len), len); });
}

int fill(uint64_t to, unsigned char value, size_t len, Stream stream) {
    CALL(true);
    return enqueue(stream,
                   [=] { return simt::find(to, len) ? memset(simt::find(to, len), value, len), 0 : ILLEGAL_ADDRESS; });
}

int create_stream(Stream* stream, unsigned) {
    CALL(true);
    return create(stream, std::make_shared<Queue>(Queue{contexts.back()}));
}
int destroy_stream(Stream stream) { return destroy(stream); }

int synchronize(Stream stream) {
    CALL(true);
    return (*stream)->capture ? CAPTURE_UNSUPPORTED : drain(**stream, end_of(**stream));
}

int create_event(Event** event, unsigned) {
    CALL(true);
    return create(event, Event{});
}
int destroy_event(Event* event) { return destroy(event); }

int record_event(Event* event, Stream stream) {
    CALL(true);
    auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    *event = {*stream, end_of(**stream) + 1, time};
    return enqueue(stream, [=] { return *time = std::chrono::steady_clock::now(), 0; });
}

int query_event(Event* event) {
    CALL(true);
    return event->queue->finished < event->position ? NOT_READY : 0;
}
int wait_event(Event* event) {
    CALL(true);
    return drain(*event->queue, event->position);
}

int stream_wait(Stream stream, Event* event, unsigned) {
    CALL(true);
    return enqueue(stream, [then = *event] { return drain(*then.queue, then.position), 0; });
}

int elapsed(float* milliseconds, Event* start, Event* end) {
    CALL(true);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return query_event(end);
}

int load_module(Module** module, const char* image) {
    CALL(true);
    const char* target = strstr(image, ".target sm_");
    if (target && atoi(target + 11) > values["capability"]) return 209;
    std::string text = image;
    for (auto& [from, to] : planted)
        for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size()) text.replace(at, from.size(), to);
    return create(module, Module{std::move(text)});
}

int unload_module(Module* module) { return destroy(module); }

int get_function(Function** function, Module* module, const char* name) {
    CALL(true);
    Function found = {name, contexts.back(), values["shared_bytes"]};
    if (module->image.find(".target sm_") != std::string::npos) {
        simt::device = found.device;
        if (int error = report(name, [&] { found.kernel = ptx::parse(module->image, name); })) return error;
        found.shared_limit = (48 << 10) - found.kernel.static_shared_bytes;
        if (found.shared_limit < 0) return OUT_OF_RESOURCES;
    } else {
        if (!simt::kernels().count(name)) return NOT_FOUND;
        found.kernel = {nullptr, simt::kernels()[name].parameter_size, 0, simt::kernels()[name].max_threads};
    }
    *function = &module->functions.emplace_back(found);
    return 0;
}

int set_function_attribute(Function* function, int id, int value) {
    CALL(true);
    function->shared_limit = value;
    return id == 8 && value + function->kernel.static_shared_bytes <= values["shared_bytes"] ? 0 : INVALID_VALUE;
}

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Stream stream;
    // The only attribute in use lets a kernel overlap the one before.
    const void* attributes;
    unsigned overlaps;
};

static int start(const LaunchConfig& config, const Function& function, const char* argument) {
    const unsigned x = config.grid[0], y = config.grid[1], threads = config.block[0];
    if (function.device != contexts.back()) return INVALID_HANDLE;
    if (!x || !y || y > 65535 || config.grid[2] * config.block[1] * config.block[2] != 1) return INVALID_VALUE;
    if (config.shared_bytes > function.shared_limit) return INVALID_VALUE;
    if (!threads || threads > function.kernel.max_threads || threads % values["warp_size"]) return OUT_OF_RESOURCES;
    std::vector<char> parameters(argument, argument + function.kernel.parameter_size);
    return enqueue(config.stream, [=] {
        const std::string& name = function.name;
        values["kernels"]++, values["ran:" + name]++;
        if (function.device == values["broken_device"] || values["broken:" + name]) return 0;
        simt::device = function.device, simt::warp_size = values["warp_size"];
        const ptx::Launch launch = {parameters.data(), {x, y, 1}, threads, config.shared_bytes, config.overlaps != 0};
        if (function.kernel.program) return report(name, [&] { ptx::run(function.kernel, launch); });
        int error = simt::launch(simt::kernels()[name], launch.parameters, launch.grid, threads, launch.shared_bytes);
        if (error) fprintf(stderr, "stand-in: %s failed with error %d\n", name.c_str(), error);
        return error;
    });
}

int launch(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
           unsigned threads_z, unsigned shared_bytes, Stream stream, void** arguments, void**) {
    CALL(true);
    return start({{x, y, z}, {threads, threads_y, threads_z}, shared_bytes, stream}, *function, (char*)arguments[0]);
}

int launch_with(const LaunchConfig* config, Function* function, void** arguments, void**) {
    CALL(true);
    return start(*config, *function, (char*)arguments[0]);
}

typedef std::vector<Task> Graph;

int begin_capture(Stream stream, int) {
    CALL(true);
    (*stream)->capture = std::make_unique<Graph>();
    return 0;
}

int end_capture(Stream stream, Graph** graph) {
    std::lock_guard<std::recursive_mutex> ending(mutex);
    std::unique_ptr<Graph> captured = std::move((*stream)->capture);
    CALL(true);
    return create(graph, *captured);
}

int instantiate(Graph** replay, Graph* graph, unsigned long long) {
    CALL(true);
    return create(replay, *graph);
}
int destroy_graph(Graph* graph) { return destroy(graph); }

int replay(Graph* graph, Stream stream) {
    CALL(true);
    for (const Task& task : *graph)
        if (int error = enqueue(stream, task)) return error;
    return 0;
}

// Runs a kernel of a test's own, whose parameter is the address of these bytes. With no blocks, it is only parsed.
[[gnu::visibility("default")]] int stand_in_run(const char* module, const char* name, unsigned blocks, unsigned threads,
                                                char* bytes, size_t size) {
    std::lock_guard<std::recursive_mutex> lock(mutex);
    const uint64_t address = (uint64_t)simt::allocations.size() << simt::OFFSET_BITS;
    simt::allocations.push_back({bytes, size, simt::device});
    const ptx::Launch launch = {&address, {blocks, 1, 1}, threads, 0, values["overlaps"] != 0};
    return report(name, [&] { ptx::run(ptx::parse(module, name), launch); });
}

}  // extern "C"

#define CUDA(function, name) EXPORT(cu##name, function) EXPORT(mu##name, function)
#define ALL(function, cuda_name, hip_name) CUDA(function, cuda_name) EXPORT(hip##hip_name, function)
#define SAME(function, name) ALL(function, name, name)
#define SECOND(function, name) ALL(function, name##_v2, name)

SAME(init, Init)
CUDA(version, DriverGetVersion)
EXPORT(hipDriverGetVersion, hip_version)
ALL(error_string, GetErrorString, DrvGetErrorString)
ALL(device_count, DeviceGetCount, GetDeviceCount)
SAME(get_device, DeviceGet)
SAME(device_name, DeviceGetName)
SAME(device_address, DeviceGetPCIBusId)
SECOND(device_memory, DeviceTotalMem)
CUDA(device_attribute, DeviceGetAttribute)
EXPORT(hipDeviceGetAttribute, hip_attribute)
EXPORT(hipGetDevicePropertiesR0600, hip_properties)
SAME(can_access_peer, DeviceCanAccessPeer)
CUDA(enable_peer, CtxEnablePeerAccess)
CUDA(retain_context, DevicePrimaryCtxRetain)
CUDA(release_context, DevicePrimaryCtxRelease_v2)
CUDA(push_context, CtxPushCurrent_v2)
CUDA(pop_context, CtxPopCurrent_v2)
EXPORT(hipDeviceEnablePeerAccess, enable_peer_device)
EXPORT(hipGetDevice, current_device)
EXPORT(hipSetDevice, set_device)
SECOND(memory_info, MemGetInfo)
ALL(allocate, MemAlloc_v2, Malloc)
ALL(release, MemFree_v2, Free)
ALL(pin, MemHostRegister_v2, HostRegister)
ALL(unpin, MemHostUnregister, HostUnregister)
SECOND(upload, MemcpyHtoDAsync)
SECOND(download, MemcpyDtoHAsync)
SECOND(copy, MemcpyDtoDAsync)
SAME(fill, MemsetD8Async)
ALL(create_stream, StreamCreate, StreamCreateWithFlags)
SECOND(destroy_stream, StreamDestroy)
SAME(synchronize, StreamSynchronize)
SAME(stream_wait, StreamWaitEvent)
ALL(create_event, EventCreate, EventCreateWithFlags)
SECOND(destroy_event, EventDestroy)
SAME(record_event, EventRecord)
SAME(query_event, EventQuery)
SAME(wait_event, EventSynchronize)
SAME(elapsed, EventElapsedTime)
SAME(load_module, ModuleLoadData)
SAME(unload_module, ModuleUnload)
SAME(get_function, ModuleGetFunction)
CUDA(set_function_attribute, FuncSetAttribute)
ALL(launch, LaunchKernel, ModuleLaunchKernel)
EXPORT(cuLaunchKernelEx, launch_with)
SECOND(begin_capture, StreamBeginCapture)
SAME(end_capture, StreamEndCapture)
SAME(instantiate, GraphInstantiateWithFlags)
SAME(destroy_graph, GraphDestroy)
SAME(replay, GraphLaunch)
SAME(destroy_graph, GraphExecDestroy)
