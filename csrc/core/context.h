// What a launcher needs from its caller. Launchers throw std::exception on failure.
#pragma once

#include <cstddef>

struct CUstream_st;  // Declared here so that a build without CUDA can include this header.

namespace tno {

// Plain numbers, so that kernel choice and tiling can be tested without a GPU.
struct GpuInfo {
  int index;
  int capability;  // major * 10 + minor
  int multiprocessors;
  int shared_bytes_per_block;
};

// Launchers allocate nothing themselves; they borrow from the caller's allocator.
class Workspace {
 public:
  virtual ~Workspace() = default;
  // Uninitialised, 256-byte aligned, and valid for all that the launcher puts on its stream.
  virtual void* take(size_t bytes) = 0;
};

struct Context {
  CUstream_st* stream;
  GpuInfo gpu;
  Workspace* workspace;
};

}  // namespace tno
