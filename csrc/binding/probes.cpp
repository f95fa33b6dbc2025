#include "binding/probes.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace tno {
namespace {

std::atomic<bool> logging{false};
std::atomic<bool> poisoning{false};
std::mutex log_mutex;
std::vector<std::string> families;

}  // namespace

void start_kernel_log() {
  const std::lock_guard lock(log_mutex);
  families.clear();
  logging = true;
}

std::vector<std::string> stop_kernel_log() {
  const std::lock_guard lock(log_mutex);
  logging = false;
  return std::exchange(families, {});
}

void log_kernel(const char* family) {
  if (!logging) return;
  const std::lock_guard lock(log_mutex);
  if (logging) families.emplace_back(family);
}

void set_poisoning(bool enabled) { poisoning = enabled; }

bool is_poisoning() { return poisoning; }

}  // namespace tno
