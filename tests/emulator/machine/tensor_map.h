// What the emulated driver keeps in a CUtensorMap, and how a box of it maps to shared memory.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace emulator {

// One chunk of a copy. Only its first `bytes` lie inside the tensor.
struct Piece {
  unsigned char* shared;
  unsigned char* global;
  int bytes;
};

struct Box {
  std::vector<Piece> pieces;
  bool rounds_to_tf32;
};

// Where the real one returns an error code, this throws and names the rule.
CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                      CUtensorMapFloatOOBfill fill);

Box locate_box(const char* what, const CUtensorMap* map, std::span<const int32_t> corner,
               const void* shared);

}  // namespace emulator
