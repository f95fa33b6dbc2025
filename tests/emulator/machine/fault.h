// A broken rule throws; the launch adds the kernel, block and thread to the message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace emulator {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
void require(bool holds, const Parts&... complaint) {
  if (!holds) throw std::runtime_error(text(complaint...));
}

}  // namespace emulator
