// Device memory that starts as NaN bytes, between two guard bands.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/context.h"

namespace tno::testing {

using Bytes = std::vector<unsigned char>;

constexpr unsigned char kUnwritten = 0xff;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class Buffer {
 public:
  Buffer(std::string name, size_t bytes) : name_(std::move(name)), bytes_(bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes + 2 * kGuard));
    memory_.reset(static_cast<unsigned char*>(memory));
    check(cudaMemset(memory, kUnwritten, bytes + 2 * kGuard));
  }

  const std::string& name() const { return name_; }
  size_t size() const { return bytes_; }
  unsigned char* data() const { return memory_.get() + kGuard; }

  void write(const Bytes& bytes) const {
    check(cudaMemcpy(data(), bytes.data(), bytes_, cudaMemcpyHostToDevice));
  }

  // Throws if a guard band was written.
  Bytes read() const {
    Bytes all(bytes_ + 2 * kGuard);
    check(cudaMemcpy(all.data(), memory_.get(), all.size(), cudaMemcpyDeviceToHost));
    for (const size_t band : {size_t{0}, kGuard + bytes_}) {
      for (size_t i = band; i < band + kGuard; ++i) {
        if (all[i] == kUnwritten) continue;
        throw std::runtime_error(name_ + ": written at byte " +
                                 std::to_string(static_cast<ptrdiff_t>(i - kGuard)) +
                                 ", outside its " + std::to_string(bytes_));
      }
    }
    return {all.begin() + kGuard, all.end() - kGuard};
  }

 private:
  // An odd multiple of 256, so that data is aligned no better than callers are promised.
  static constexpr size_t kGuard = size_t{17} * 256;

  struct Free {
    void operator()(void* memory) const { cudaFree(memory); }
  };

  std::string name_;
  size_t bytes_;
  std::unique_ptr<unsigned char, Free> memory_;
};

class GuardedWorkspace : public Workspace {
 public:
  void* take(size_t bytes) override {
    return buffers_.emplace_back("workspace " + std::to_string(buffers_.size()), bytes).data();
  }

  void require_intact_guards() const {
    for (const Buffer& buffer : buffers_) buffer.read();
  }

 private:
  std::deque<Buffer> buffers_;
};

}  // namespace tno::testing
