// The part of CUDA's runtime that torch calls: devices, streams, events, copies and graphs.
#include <cuda.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "streams.h"

using namespace standin;

using Moment = std::chrono::steady_clock::time_point;

struct CUevent_st {
  std::shared_ptr<Moment> reached;  // for an event that is timed
  std::mutex mutex;  // NCCL's watchdog queries an event while another thread records it
  Marker marker;

  Marker read() {
    std::lock_guard lock(mutex);
    return marker;
  }
};

struct CUgraph_st {
  std::shared_ptr<Graph> captured;
};

struct CUgraphExec_st {
  std::shared_ptr<Graph> captured;
};

namespace {

constexpr int kDevices = 8;
thread_local int current_device = 0;
std::array<std::atomic<bool>, kDevices> in_use;

template <class Out, class Value>
cudaError_t answer(Out *out, Value value) {
  if (out) *out = value;
  return cudaSuccess;
}

cudaError_t status_of(const Marker &marker) {
  return marker.passed() ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int *device) { return answer(device, current_device); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 0); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) { return answer(value, 0); }

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  in_use.at(device) = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", device + 0x10);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  cudaDeviceProp gpu{};
  std::strcpy(gpu.name, "Stand-in GPU");
  gpu.uuid.bytes[3] = device;  // as in the stand-in for NVML
  gpu.pciBusID = device + 0x10;
  gpu.major = 9;
  size_t available;
  cudaMemGetInfo(&available, &gpu.totalGlobalMem);
  gpu.multiProcessorCount = 8;
  gpu.warpSize = 32;
  gpu.sharedMemPerBlock = 49152;
  gpu.maxThreadsPerBlock = 1024;
  gpu.maxThreadsPerMultiProcessor = 2048;
  for (int &limit : gpu.maxThreadsDim) limit = 1024;
  for (int &limit : gpu.maxGridSize) limit = 65535;
  return answer(properties, gpu);
}

// torch opens libcuda.so.1 for these two, which is why the library goes by that name.

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = in_use.at(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = reinterpret_cast<CUcontext>(&in_use.at(current_device));
  return CUDA_SUCCESS;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  answer(least, 0);
  return answer(greatest, -3);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  return answer(stream, create_stream());
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  return answer(stream, create_stream());
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return status_of(mark(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  synchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  for (cudaStream_t stream : all_streams()) synchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  wait_for(stream, event->read());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = new CUevent_st;
  if (!(flags & cudaEventDisableTiming)) (*event)->reached = std::make_shared<Moment>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::lock_guard lock(event->mutex);
  if (event->reached) submit(stream, [at = event->reached] { *at = std::chrono::steady_clock::now(); });
  return answer(&event->marker, mark(stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return status_of(event->read()); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  await_gpu([marker = event->read()] { return marker.passed(); });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->reached || !end->reached) return cudaErrorInvalidResourceHandle;
  std::chrono::duration<float, std::milli> elapsed = *end->reached - *start->reached;
  return answer(milliseconds, elapsed.count());
}

// Copies

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *) {
  return answer(attributes, cudaPointerAttributes{});
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
  submit(stream, [=] { std::memset(memory, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) {  // the caller may reuse its buffer at once
    auto first = static_cast<const char *>(from);
    std::vector<char> copy(first, first + bytes);
    submit(stream, [to, copy] { std::memcpy(to, copy.data(), copy.size()); });
  } else {
    submit(stream, [=] { std::memmove(to, from, bytes); });
  }
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  begin_capture(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  return answer(graph, new CUgraph_st{end_capture(stream)});
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  bool active = mark(stream).capture != nullptr;
  return answer(status, active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **,
#endif
                                     size_t *dependencies) {
  static CUgraph_st unfinished;  // callers only attach user objects to it
  if (auto capture = mark(stream).capture) {
    answer(id, capture->id);
    answer(graph, &unfinished);
    answer(dependencies, 0);
  }
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  return answer(count, graph->captured->nodes.size());
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long) {
  return answer(executable, new CUgraphExec_st{graph->captured});
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  submit(stream, [graph = executable->captured] {
    for (const Work &node : graph->nodes) node();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// What a graph is given to own is kept for good.

cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *owned, cudaHostFn_t, unsigned,
                                 unsigned) {
  return answer(object, static_cast<cudaUserObject_t>(owned));
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }

cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}

}  // extern "C"
