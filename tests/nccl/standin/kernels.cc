// Kernel launches. torch.cuda._sleep takes its time, at a billion cycles a second. A contiguous
// fill, product of int32 or sum of float32 gives its result, because torch's own control flow or a
// workload's check depends on those. Every other kernel takes its turn and computes nothing.
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "streams.h"

using namespace standin;

namespace {

// It copies what it needs from the arguments, which are gone once the launch returns.
using Kernel = std::function<Work(void **arguments)>;

thread_local cudaStream_t configured_stream;

std::unordered_map<const void *, Kernel> &kernels() {
  static auto &by_host_stub = *new std::unordered_map<const void *, Kernel>;
  return by_host_stub;
}

Work sleep_kernel(void **arguments) {
  std::chrono::nanoseconds time(*static_cast<int64_t *>(arguments[0]));
  return [time] { std::this_thread::sleep_for(time); };
}

Kernel fill_kernel(size_t width) {
  return [width](void **arguments) -> Work {
    int count = *static_cast<int *>(arguments[0]);
    std::array<char, 8> value;
    std::memcpy(value.data(), arguments[1], width);
    char *out = *static_cast<char **>(arguments[2]);
    return [=] {
      for (int i = 0; i < count; ++i) std::memcpy(out + i * width, value.data(), width);
    };
  };
}

Work multiply_kernel(void **arguments) {
  int count = *static_cast<int *>(arguments[0]);
  auto operands = *static_cast<std::array<int *, 3> *>(arguments[2]);
  return [=] {
    for (int i = 0; i < count; ++i) operands[0][i] = operands[1][i] * operands[2][i];
  };
}

Work add_kernel(void **arguments) {
  int count = *static_cast<int *>(arguments[0]);
  float alpha = *static_cast<float *>(arguments[1]);
  auto operands = *static_cast<std::array<float *, 3> *>(arguments[2]);
  return [=] {
    for (int i = 0; i < count; ++i) operands[0][i] = operands[1][i] + alpha * operands[2][i];
  };
}

// By the type's letter in a mangled name. The 16-bit floats are classes, which begin with N.
size_t width_of(char type) {
  switch (type) {
    case 'a': case 'b': case 'h': return 1;
    case 'f': case 'i': return 4;
    case 'd': case 'l': return 8;
    default: return 2;
  }
}

cudaError_t launch(const void *stub, void **arguments, cudaStream_t stream) {
  static const bool blocking = std::getenv("CUDA_LAUNCH_BLOCKING");
  auto known = kernels().find(stub);
  submit(stream, known == kernels().end() ? [] {} : known->second(arguments));
  if (blocking) synchronize(stream);
  return cudaSuccess;
}

}  // namespace

extern "C" {

void __cudaRegisterFunction(void **, const char *stub, char *, const char *mangled, ...) {
  constexpr std::string_view fill = "FillFunctorI";
  std::string_view name = mangled;
  auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (has("spin_kernel")) kernels()[stub] = sleep_kernel;
  if (!has("vectorized_elementwise_kernel")) return;
  if (has(fill)) kernels()[stub] = fill_kernel(width_of(name[name.find(fill) + fill.size()]));
  if (has("BinaryFunctorIiii") && has("MulFunctor")) kernels()[stub] = multiply_kernel;
  if (has("15CUDAFunctor_addIf")) kernels()[stub] = add_kernel;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, cudaStream_t *stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                             cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

}  // extern "C"
