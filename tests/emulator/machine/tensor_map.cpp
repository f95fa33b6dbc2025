#include "machine/tensor_map.h"

#include <algorithm>
#include <cstring>

#include "core/portable.h"
#include "machine/fault.h"
#include "machine/memory.h"

namespace emulator {
namespace {

constexpr uint32_t kMostRank = 5;
constexpr uint32_t kEncoded = 0x7e4503a9;
constexpr int kMapAlignment = 64;
constexpr int kSharedAlignment = 128;

struct TensorMap {
  unsigned char* data;
  std::array<int64_t, kMostRank> size, stride;
  std::array<uint16_t, kMostRank> count;  // The elements that a box takes along each dimension.
  std::array<uint8_t, kMostRank> step;
  uint8_t rank, span;
  bool rounds_to_tf32;
  uint32_t mark;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

int element_bytes(CUtensorMapDataType type) {
  constexpr std::array kBytes{1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4};
  require(type < kBytes.size(), "tensor map: data type ", type, " is not emulated");
  return kBytes[type];
}

bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                      CUtensorMapFloatOOBfill fill) {
  require(is_aligned(map, kMapAlignment), "tensor map: the map is not 64-byte aligned");
  require(is_aligned(data, kChunkBytes), "tensor map: the data is not 16-byte aligned");
  require(rank >= 1 && rank <= kMostRank, "tensor map: rank ", rank, " is not 1 to 5");
  require(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B &&
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE && steps[0] == 1,
          "tensor map: interleaving, NaN fill, swizzle atoms and an innermost element stride are ",
          "not emulated");
  TensorMap encoded{};
  encoded.data = static_cast<unsigned char*>(data);
  encoded.rank = rank;
  encoded.span = kChunkBytes << swizzle;
  encoded.rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  encoded.mark = kEncoded;
  for (uint32_t i = 0; i < rank; ++i) {
    const uint64_t stride = i == 0 ? element_bytes(type) : strides[i - 1];
    require(sizes[i] >= 1 && sizes[i] <= 1ULL << 32, "tensor map: dimension ", i, " has size ",
            sizes[i], ", not 1 to 2^32");
    require(i == 0 || (stride % kChunkBytes == 0 && stride < 1ULL << 40), "tensor map: dimension ",
            i, " has a stride of ", stride, " bytes, not a multiple of 16 below 2^40");
    require(box[i] >= 1 && box[i] <= 256, "tensor map: dimension ", i, " has a box of ", box[i],
            ", not 1 to 256");
    require(steps[i] >= 1 && steps[i] <= 8, "tensor map: dimension ", i, " has element stride ",
            steps[i], ", not 1 to 8");
    encoded.size[i] = static_cast<int64_t>(sizes[i]);
    encoded.stride[i] = static_cast<int64_t>(stride);
    encoded.count[i] = tno::ceil_div(box[i], steps[i]);
    encoded.step[i] = steps[i];
  }
  const int64_t row = box[0] * encoded.stride[0];
  require(row % kChunkBytes == 0, "tensor map: box rows of ", row, " bytes, not a multiple of 16");
  // Wider rows are illegal. Narrower ones are legal, but their layout is not documented.
  require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row == encoded.span, "tensor map: box rows of ",
          row, " bytes under a swizzle of ", int{encoded.span});
  memcpy(map, &encoded, sizeof encoded);
  return CUDA_SUCCESS;
}

Box locate_box(const char* what, const CUtensorMap* map, std::span<const int32_t> corner,
               const void* shared) {
  TensorMap tensor{};
  memcpy(&tensor, map, sizeof tensor);
  require(is_aligned(map, kMapAlignment) && tensor.mark == kEncoded, what,
          ": the tensor map is misaligned or was never encoded");
  require(corner.size() == tensor.rank, what, ": ", corner.size(), " coordinates for rank ",
          int{tensor.rank});
  const int64_t element = tensor.stride[0];
  require(corner[0] * element % kChunkBytes == 0, what, ": the innermost coordinate ", corner[0],
          " is not at a multiple of 16 bytes");

  const int64_t row_bytes = tensor.count[0] * element;
  int64_t rows = 1;
  for (int i = 1; i < tensor.rank; ++i) rows *= tensor.count[i];
  require_shared(what, shared, rows * row_bytes, kSharedAlignment);

  Box box{{}, tensor.rounds_to_tf32};
  const auto* place = static_cast<const unsigned char*>(shared);
  for (int64_t row = 0; row < rows; ++row) {
    bool inside = true;
    int64_t offset = 0;
    for (int64_t i = 1, rest = row; i < tensor.rank; rest /= tensor.count[i++]) {
      const int64_t index = corner[i] + rest % tensor.count[i] * tensor.step[i];
      inside = inside && index >= 0 && index < tensor.size[i];
      offset += index * tensor.stride[i];
    }
    for (int64_t along = 0; along < row_bytes; along += kChunkBytes, place += kChunkBytes) {
      const int64_t first = corner[0] * element + along;
      const int64_t left = inside && first >= 0 ? tensor.size[0] * element - first : 0;
      Piece piece{swizzled(place, tensor.span), nullptr,
                  static_cast<int>(std::clamp<int64_t>(left, 0, kChunkBytes))};
      if (piece.bytes > 0) {
        piece.global = tensor.data + offset + first;
        require_global(what, piece.global, piece.bytes, kChunkBytes);
      }
      box.pieces.push_back(piece);
    }
  }
  return box;
}

}  // namespace emulator
