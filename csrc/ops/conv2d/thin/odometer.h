// Index arithmetic without division. The thin kernels often run for only a few microseconds, of
// which a handful of divisions in each thread would be a good part.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "core/view.h"

namespace tno::conv2d::thin {

// Whether 0 <= coordinate < size, in one comparison.
TNO_HOST_DEVICE bool is_below(int coordinate, int64_t size) {
  return static_cast<uint32_t>(coordinate) < static_cast<uint32_t>(size);
}

// Where a pixel starts in a dense channels-last tensor. Narrow factors multiply faster.
TNO_HOST_DEVICE int64_t pixel_offset(const Dims4& size, int64_t image, uint32_t y, uint32_t x) {
  const int64_t row = image * static_cast<uint32_t>(size.h) + y;
  return (row * static_cast<uint32_t>(size.w) + x) * static_cast<uint32_t>(size.c);
}

class Divisor {
 public:
  struct Result {
    int64_t quotient;
    int remainder;
  };

  Divisor() = default;
  explicit Divisor(int64_t value)
      : value_(static_cast<int>(value)), reciprocal_(UINT64_MAX / value) {}

  TNO_HOST_DEVICE int value() const { return value_; }

  // The estimate is short by one at most.
  TNO_HOST_DEVICE Result divide(uint64_t number) const {
    const auto estimate = static_cast<int64_t>(__uint128_t{number} * reciprocal_ >> 64);
    const auto rest = static_cast<int>(number - estimate * value_);
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  int value_ = 1;
  uint64_t reciprocal_ = UINT64_MAX;
};

// Walks through a batch of images in equal steps. A place within an image is a number of Digits
// digits, least significant first.
template <int Digits>
struct Odometer {
  struct Reading {
    int digit[Digits];
    int64_t image;
  };

  Divisor radix[Digits];
  Reading step;

  TNO_HOST_DEVICE int64_t places_per_image() const {
    int64_t places = 1;
    for (int i = 0; i < Digits; ++i) places *= radix[i].value();
    return places;
  }

  TNO_HOST_DEVICE Reading at(int64_t place) const {
    Reading reading{{}, place};
    for (int i = 0; i < Digits; ++i) {
      const Divisor::Result result = radix[i].divide(reading.image);
      reading.digit[i] = result.remainder;
      reading.image = result.quotient;
    }
    return reading;
  }

  TNO_HOST_DEVICE void advance(Reading& reading) const {
    int carry = 0;
    for (int i = 0; i < Digits; ++i) {
      const int sum = reading.digit[i] + step.digit[i] + carry;
      carry = sum >= radix[i].value() ? 1 : 0;
      reading.digit[i] = sum - carry * radix[i].value();
    }
    reading.image += step.image + carry;
  }
};

}  // namespace tno::conv2d::thin
