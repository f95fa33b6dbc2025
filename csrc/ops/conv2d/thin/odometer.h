// Walks through a batch of images in equal steps, with no division along the way.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tno::conv2d::thin {

// Whether 0 <= coordinate < size, in one comparison.
TNO_HOST_DEVICE bool is_below(int coordinate, int64_t size) {
  return static_cast<uint32_t>(coordinate) < static_cast<uint32_t>(size);
}

// A place within an image is a number of Digits digits, least significant first.
template <int Digits>
struct Odometer {
  struct Reading {
    int digit[Digits];
    int64_t image;
  };

  int radix[Digits];
  Reading step;

  TNO_HOST_DEVICE int64_t places_per_image() const {
    int64_t places = 1;
    for (int i = 0; i < Digits; ++i) places *= radix[i];
    return places;
  }

  TNO_HOST_DEVICE Reading at(uint64_t place) const {
    Reading reading{};
    for (int i = 0; i < Digits; ++i) {
      const auto base = static_cast<uint32_t>(radix[i]);
      reading.digit[i] = static_cast<int>(place % base);
      place /= base;
    }
    reading.image = static_cast<int64_t>(place);
    return reading;
  }

  TNO_HOST_DEVICE void advance(Reading& reading) const {
    int carry = 0;
    for (int i = 0; i < Digits; ++i) {
      const int sum = reading.digit[i] + step.digit[i] + carry;
      carry = sum >= radix[i] ? 1 : 0;
      reading.digit[i] = sum - carry * radix[i];
    }
    reading.image += step.image + carry;
  }
};

}  // namespace tno::conv2d::thin
