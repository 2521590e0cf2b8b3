// Stands in for the CUDA calls of TVM's runtime, of relayq's and of the kit. The machine has two GPUs.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include <functional>
#include <map>
#include <vector>

#include "threads.h"

namespace {
constexpr size_t PAGE = 4096, ALIGNMENT = 256;
enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, NO_BINARY_FOR_GPU = 209, UNSUPPORTED_PTX = 222 };
enum { ILLEGAL_ADDRESS = 700, CAPTURING = 900, CAPTURE_SPOILED = 901 };
struct Block { char* start; size_t size; int gpu; };
std::map<char*, Block> blocks;
thread_local int current;

struct Launch {
  const Kernel* kernel;
  unsigned grid[3], block[3], shared;
  std::vector<uint64_t> values;
  void operator()() { emulated_launch(kernel, values.data(), grid[0], block[0], shared); }
};
struct KernelParams { const Kernel* kernel; unsigned grid[3], block[3], shared; void **arguments, **extra; };

// A graph is the work that was captured, and a node is the address of a part of that.
using Task = std::function<void()>;
using Work = std::vector<Task>;
struct Executable { Work work; Task* nodes; };
// The default stream's work is done at once, and another's as late as can be.
struct Stream { Work work; bool captures, is_spoiled; };
struct Event { double ms; Stream* stream; };
struct LaunchConfig { unsigned grid[3], block[3], shared; Stream* stream; };
struct CopyEnd { size_t x, y; int kind; char *host, *address, *array; size_t pitch; };
struct Copy2d { CopyEnd from, to; size_t length, count; };

int enqueue(Stream* stream, Task task) {
  if (stream && stream->is_spoiled) return CAPTURE_SPOILED;
  return stream ? stream->work.push_back(task) : task(), 0;
}

int finish(Stream* stream) {
  if (!stream) return 0;
  if (stream->captures) return CAPTURING;
  for (auto& task : stream->work) task();
  return stream->work.clear(), 0;
}

// Returns -1 for the host's memory.
int gpu_of(const void* pointer) {
  auto next = blocks.upper_bound((char*)pointer);
  if (next-- == blocks.begin() || pointer >= next->second.start + next->second.size) return -1;
  return next->second.gpu;
}

int read_launch(const KernelParams& given, Launch& launch) {
  launch = {given.kernel, {given.grid[0], 1, 1}, {given.block[0], 1, 1}, given.shared};
  void** argument = given.arguments;
  for (const int* size = given.kernel->sizes; *size; ++size) {
    memcpy(&launch.values.emplace_back(), *argument++, *size);
    if (*size == 8 && gpu_of((char*)launch.values.back()) != current) return ILLEGAL_ADDRESS;
  }
  return given.grid[0] && given.shared <= given.kernel->allowed_shared ? 0 : INVALID_VALUE;
}
}  // namespace

extern "C" {
int emulated_capability = 80, emulated_driver_is_old;
int emulated_spoils_captures;  // as another thread does that synchronizes the device
int emulated_launches, emulated_captures, emulated_graph_launches, emulated_node_updates, emulated_allocations;
int emulated_bytes_to_host, emulated_bytes_from_host, emulated_bytes_on_gpu;

// Memory starts as junk, and ends at a page that can't be touched.
int cudaMalloc(char** pointer, size_t size) {
  size_t used = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, whole = (used + PAGE - 1) / PAGE * PAGE + 2 * PAGE;
  char* block = static_cast<char*>(mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(block + PAGE, whole - 2 * PAGE, PROT_READ | PROT_WRITE);
  memset(block + PAGE, 0xFF, whole - 2 * PAGE);
  ++emulated_allocations;
  blocks[*pointer = block + whole - PAGE - used] = {block, whole, current};
  return 0;
}
int cudaFree(char* pointer) { return munmap(blocks[pointer].start, blocks[pointer].size), blocks.erase(pointer), 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size, int, Stream* stream) {
  (gpu_of(to) < 0 ? emulated_bytes_to_host : gpu_of(from) < 0 ? emulated_bytes_from_host : emulated_bytes_on_gpu) += size;
  return enqueue(stream, [=] { memcpy(to, from, size); });
}
int cuMemcpyAsync(void* to, const void* from, size_t size, Stream* stream) {
  return cudaMemcpyAsync(to, from, size, 0, stream);
}
int cuMemcpy(void* to, const void* from, size_t size) { return cuMemcpyAsync(to, from, size, nullptr); }
int cuMemcpy2DUnaligned_v2(const Copy2d* copy) {
  enum { UNIFIED = 4 };
  auto [from, to, length, count] = *copy;
  if (from.kind != UNIFIED || to.kind != UNIFIED || from.pitch < length || to.pitch < length) return INVALID_VALUE;
  for (size_t line = 0; line < count; ++line) cuMemcpy(to.address + line * to.pitch, from.address + line * from.pitch, length);
  return 0;
}
int cuMemsetD8_v2(void* to, unsigned char value, size_t size) { return memset(to, value, size), 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = size_t(1) << 33, 0; }

int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaSetDevice(int device) { return device < 2 ? current = device, 0 : INVALID_DEVICE; }
int cuDeviceGet(int* device, int number) { return *device = number, number < 2 ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char* name) { return strcpy(name, "emulator"), 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, 0; }
int cuCtxSetCurrent(intptr_t context) { return cudaSetDevice(context - 1); }
int cudaDeviceGetAttribute(int* value, int attribute) {
  enum { PROCESSORS = 16, MAJOR = 75, MINOR = 76 };
  std::map<int, int> known = {{PROCESSORS, 8}, {MAJOR, emulated_capability / 10}, {MINOR, emulated_capability % 10}};
  return *value = known.count(attribute) ? known[attribute] : 1024, 0;
}
int cudaGetLastError() { return 0; }
int cuGetErrorName(int error, const char** name) {
  std::map<int, const char*> names = {
      {NO_BINARY_FOR_GPU, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
      {UNSUPPORTED_PTX, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"},
      {ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"}};
  return *name = names.count(error) ? names[error] : "CUDA_ERROR_UNKNOWN", 0;
}

int cuStreamCreate(Stream** stream) { return *stream = new Stream(), 0; }
int cudaStreamDestroy(Stream* stream) { return finish(stream), delete stream, 0; }
int cudaStreamSynchronize(Stream* stream) { return finish(stream); }
int cudaStreamWaitEvent(Stream* stream, Event* event) {
  return stream == event->stream ? 0 : enqueue(stream, [other = event->stream] { finish(other); });
}
int cudaEventCreate(Event** event) { return *event = new Event(), 0; }
int cudaEventDestroy(Event*) { return 0; }  // a stream may still record it
int cudaEventRecord(Event* event, Stream* stream) {
  return enqueue(event->stream = stream, [=] {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  });
}
int cudaEventSynchronize(Event* event) { return finish(event->stream); }
int cudaEventElapsedTime(float* ms, Event* start, Event* end) { return *ms = end->ms - start->ms, 0; }

int cuStreamBeginCapture_v2(Stream* stream) {
  if (!stream || finish(stream)) return CAPTURING;
  ++emulated_captures;
  return stream->captures = true, stream->is_spoiled = emulated_spoils_captures, 0;
}
int cuStreamEndCapture(Stream* stream, Work** graph) {
  *graph = stream->is_spoiled ? nullptr : new Work(stream->work);
  return *stream = {}, *graph ? 0 : CAPTURE_SPOILED;
}
int cuGraphInstantiateWithFlags(Executable** made, Work* graph) { return *made = new Executable{*graph, graph->data()}, 0; }
int cuGraphDestroy(Work* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Executable* graph) { return delete graph, 0; }
int cuGraphLaunch(Executable* graph, Stream* stream) {
  ++emulated_graph_launches;
  for (auto& task : graph->work) enqueue(stream, task);
  return 0;
}
// No order is promised for nodes or edges, so the last comes first.
int cuGraphGetNodes(Work* graph, Task** nodes, size_t* count) {
  for (size_t n = 0; nodes && n < *count; ++n) nodes[n] = &graph->back() - n;
  return *count = graph->size(), 0;
}
int cuGraphGetEdges(Work* graph, Task** from, Task** to, size_t* count) {
  for (size_t n = 0; n < *count; ++n) to[n] = &graph->back() - n, from[n] = to[n] - 1;
  return 0;
}
int cuGraphKernelNodeGetParams(Task* node, KernelParams* params) {
  Launch* own = node->target<Launch>();
  return own ? *params = {own->kernel, {own->grid[0], 1, 1}, {own->block[0], 1, 1}, own->shared}, 0 : INVALID_VALUE;
}
int cuGraphExecKernelNodeSetParams(Executable* graph, Task* node, const KernelParams* params) {
  ++emulated_node_updates;
  return read_launch(*params, *graph->work.at(node - graph->nodes).target<Launch>());
}

// An image is what `nvcc` beside this file writes.
int cuModuleLoadData(void** module, const char* image) {
  int capability, has_ptx, path;
  sscanf(image, "sm_%d %d %n", &capability, &has_ptx, &path);
  bool needs_ptx = capability / 10 != emulated_capability / 10;
  if (capability > emulated_capability || (needs_ptx && !has_ptx)) return NO_BINARY_FOR_GPU;
  return needs_ptx && emulated_driver_is_old ? UNSUPPORTED_PTX : !(*module = dlopen(image + path, RTLD_NOW));
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  char symbol[256];
  snprintf(symbol, sizeof symbol, "%s_emulated", name);
  return !(*function = dlsym(module, symbol));
}
int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  enum { MOST_DYNAMIC_SHARED = 8 };
  return attribute == MOST_DYNAMIC_SHARED && value <= MOST_SHARED ? kernel->allowed_shared = value, 0 : INVALID_VALUE;
}
int cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** arguments) {
  Launch launch;
  if (int error = read_launch({kernel, {config->grid[0]}, {config->block[0]}, config->shared, arguments}, launch)) return error;
  ++emulated_launches;
  return enqueue(config->stream, launch);
}
int cuLaunchKernel(
    const Kernel* kernel, unsigned blocks, unsigned, unsigned, unsigned size, unsigned, unsigned, unsigned shared,
    Stream* stream, void** arguments) {
  LaunchConfig config = {{blocks}, {size}, shared, stream};
  return cuLaunchKernelEx(&config, kernel, arguments);
}

#define SAME(name, as) int name() __attribute__((alias(#as)));
SAME(cuInit, cudaGetLastError)
SAME(cudaPeekAtLastError, cudaGetLastError)
SAME(cuModuleUnload, cudaGetLastError)
SAME(cuCtxSynchronize, cudaGetLastError)
SAME(cuMemAlloc_v2, cudaMalloc)
SAME(cuMemFree_v2, cudaFree)
SAME(cuCtxGetDevice, cudaGetDevice)
SAME(cuDeviceGetAttribute, cudaDeviceGetAttribute)
SAME(cudaStreamCreateWithFlags, cuStreamCreate)
SAME(cuStreamDestroy_v2, cudaStreamDestroy)
SAME(cuStreamSynchronize, cudaStreamSynchronize)
SAME(cuEventCreate, cudaEventCreate)
SAME(cuEventDestroy_v2, cudaEventDestroy)
SAME(cuEventRecord, cudaEventRecord)
SAME(cuEventElapsedTime, cudaEventElapsedTime)
}
