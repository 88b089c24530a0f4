// The stand-in's GPU: streams that run queued work in order, each on a thread of its own.
// docs/testing.md lists what this assumes of real hardware, and `make gpu-check` tests each point.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <vector>

namespace standin {

using Work = std::function<void()>;
using Condition = std::function<bool()>;

// What a capture has collected. A replay runs it in the order in which it was captured.
struct Graph {
  unsigned long long id;
  std::vector<Work> nodes;
  std::vector<cudaStream_t> streams;
};

// The point that a stream's queue had reached at some moment.
struct Marker {
  cudaStream_t stream = nullptr;
  long position = 0;
  std::shared_ptr<Graph> capture;

  bool passed() const;
};

// A GPU waits at no cost to the CPU, and a host that waits for its GPU spins.
void sleep_until(const Condition &done);
void spin_until(const Condition &done);
void await_gpu(const Condition &done);

cudaStream_t create_stream();
std::vector<cudaStream_t> all_streams();
void submit(cudaStream_t stream, Work work);
Marker mark(cudaStream_t stream);
void wait_for(cudaStream_t stream, const Marker &marker);
void synchronize(cudaStream_t stream);

void begin_capture(cudaStream_t stream);
std::shared_ptr<Graph> end_capture(cudaStream_t stream);

}  // namespace standin
