// The stand-in's settings, counters and streams, which its driver, compiler and BLAS share.
#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "simt.h"

// Tests set and read these by name. The defaults are in driver.cpp.
extern std::map<std::string, long long> values;
extern std::recursive_mutex mutex;

// Gives 0, or an error that loses the device.
typedef std::function<int()> Task;

// Work waits here until something needs its result.
struct Queue {
    int device;
    std::deque<Task> tasks;
    size_t finished = 0;
    std::unique_ptr<std::vector<Task>> capture;
};
typedef std::shared_ptr<Queue>* Stream;

int enqueue(Stream stream, Task task);

// Counts a call, and gives the error that a test has asked for or that the current device is stuck with.
int begin_call(const char* name, bool needs_context);

#define CALL(needs_context)                            \
    std::lock_guard<std::recursive_mutex> lock(mutex); \
    if (int error = begin_call(__func__, needs_context)) return error
#define EXPORT(symbol, function) \
    extern "C" [[gnu::visibility("default"), gnu::alias(#function)]] decltype(function) symbol;
