// Kernels in one stream never overlap, so they can share counters that each leaves at zero. A graph
// may be replayed on any stream, so each stream of each capture gets counters of its own.
#include "core/counters.cuh"

#include <map>
#include <mutex>
#include <tuple>

#include "core/launch.cuh"

namespace tno {

constexpr int kPooledCounters = 1 << 16;
__device__ uint32_t counter_pool[kPooledCounters];

namespace {

// Whether it is captured, the capture, the stream, and the number of counters.
using Owner = std::tuple<bool, uint64_t, uint64_t, int>;

Owner find_owner(int count, cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "asking about graph capture");
  if (status != cudaStreamCaptureStatusNone) {
    return {true, id, reinterpret_cast<uintptr_t>(stream), count};
  }
  // Unlike its handle, a stream's id is never reused, and tells per-thread default streams apart.
  check_cuda(cudaStreamGetId(stream, &id), "identifying a stream");
  return {false, 0, id, count};
}

class Pool {
 public:
  // Null once the pool is spent.
  uint32_t* lend(const Owner& owner, int count) {
    if (const auto found = lent_.find(owner); found != lent_.end()) return found->second;
    if (used_ + count > kPooledCounters) return nullptr;
    if (start_ == nullptr) {
      check_cuda(cudaGetSymbolAddress(&start_, counter_pool), "finding the counters");
    }
    uint32_t* counters = static_cast<uint32_t*>(start_) + used_;
    lent_.emplace(owner, counters);
    used_ += count;
    return counters;
  }

 private:
  std::map<Owner, uint32_t*> lent_;
  void* start_ = nullptr;
  int used_ = 0;
};

}  // namespace

uint32_t* take_counters(int count, const Context& context) {
  static std::mutex mutex;
  static std::map<int, Pool> pools;  // One for each GPU.
  const Owner owner = find_owner(count, context.stream);
  {
    const std::lock_guard<std::mutex> lock(mutex);
    if (uint32_t* counters = pools[context.gpu.index].lend(owner, count)) return counters;
  }
  // Nothing tells us when a graph dies, so a process that captures thousands pays for the zeroing.
  const size_t bytes = count * sizeof(uint32_t);
  void* counters = context.workspace->take(bytes);
  check_cuda(cudaMemsetAsync(counters, 0, bytes, context.stream), "zeroing counters");
  return static_cast<uint32_t*>(counters);
}

}  // namespace tno
