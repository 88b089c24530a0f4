// Device memory, which is host memory up to a cap of $STANDIN_MEMORY_GIB.
//
// Processes share their GPUs if $STANDIN_LEDGER names a folder. Each writes what it holds into the
// file DEVICE.PID there, and the stand-in for NVML lists those files.
#include <cuda.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

#include "streams.h"

namespace {

constexpr size_t kContext = size_t{300} << 20;  // what a process holds as soon as it uses a GPU

struct Allocation {
  int device;
  size_t bytes;
};

std::recursive_mutex mutex;
auto &held = *new std::map<int, size_t>;  // never destroyed, as torch frees memory after main
auto &allocations = *new std::map<void *, Allocation>;

size_t capacity() {
  const char *gibibytes = std::getenv("STANDIN_MEMORY_GIB");
  return static_cast<size_t>(gibibytes ? std::atol(gibibytes) : 16) << 30;
}

int current_device() {
  int device;
  cudaGetDevice(&device);
  return device;
}

size_t in_use(int device) {
  size_t total = held.count(device) ? held[device] : 0;
  const char *ledger = std::getenv("STANDIN_LEDGER");
  if (!ledger) return total;
  for (const auto &file : std::filesystem::directory_iterator(ledger)) {
    int theirs, pid;
    size_t bytes = 0;
    if (std::sscanf(file.path().filename().c_str(), "%d.%d", &theirs, &pid) != 2) continue;
    if (theirs == device && pid != getpid() && !kill(pid, 0)) std::ifstream(file.path()) >> bytes;
    total += bytes;
  }
  return total;
}

bool change(int device, long bytes) {
  std::lock_guard lock(mutex);
  held.try_emplace(device, kContext);
  if (bytes > 0 && in_use(device) + bytes > capacity()) return false;
  held[device] += bytes;
  if (const char *ledger = std::getenv("STANDIN_LEDGER")) {
    std::string name = std::to_string(device) + "." + std::to_string(getpid());
    std::filesystem::path folder(ledger), draft = folder / ("new." + name);
    std::ofstream(draft) << held[device];
    std::filesystem::rename(draft, folder / name);
  }
  return true;
}

void *untouched_pages(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  std::lock_guard lock(mutex);
  if (!change(current_device(), bytes)) return cudaErrorMemoryAllocation;
  allocations[*memory = untouched_pages(bytes)] = {current_device(), bytes};
  return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
  if (memory) cudaDeviceSynchronize();
  std::lock_guard lock(mutex);
  if (auto found = allocations.extract(memory)) {
    munmap(memory, found.mapped().bytes + 1);
    change(found.mapped().device, -found.mapped().bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
  constexpr size_t alignment = 512;
  *memory = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
  return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *memory) {
  if (memory) cudaDeviceSynchronize();
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  std::lock_guard lock(mutex);
  *total = capacity();
  *available = *total - std::min(*total, in_use(current_device()));
  return cudaSuccess;
}

// The backend cudaMallocAsync

cudaError_t cudaMallocAsync(void **memory, size_t bytes, cudaStream_t) {
  return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeAsync(void *memory, cudaStream_t) { return cudaFree(memory); }
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *, int) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void *) { return cudaSuccess; }

// Expandable segments. A reserved range can be used at once, so mapping has nothing to do.

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void *>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult *found) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, found);
}
#endif

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(untouched_pages(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  munmap(reinterpret_cast<void *>(start), bytes + 1);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *where, unsigned long long) {
  if (!change(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new Allocation{where->location.id, bytes});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto *allocation = reinterpret_cast<Allocation *>(handle);
  change(allocation->device, -allocation->bytes);
  delete allocation;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) { return CUDA_SUCCESS; }

}  // extern "C"
