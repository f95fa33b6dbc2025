// Division by a number known before the launch, as a multiply and a shift. A GPU has no integer
// divider, and the 20 instructions of an ordinary division would outweigh a streaming kernel's own.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tno {

// Exact while both numbers are below 2^31.
class Divisor {
 public:
  explicit Divisor(uint32_t value = 1) : value_(value) {
    while ((uint64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  // Leaves the quotient in `number` and returns the remainder.
  TNO_HOST_DEVICE uint32_t split(uint32_t& number) const {
    const auto high = static_cast<uint32_t>(uint64_t{number} * multiplier_ >> 32);
    const uint32_t quotient = (high + number) >> shift_;
    const uint32_t remainder = number - quotient * value_;
    number = quotient;
    return remainder;
  }

 private:
  uint32_t value_;
  uint32_t multiplier_ = 0;
  uint32_t shift_ = 0;
};

}  // namespace tno
