// What lets tests and `check` see inside an op. Both switches are for the whole process, since
// backward passes run on other threads.
#pragma once

#include <string>
#include <vector>

namespace tno {

void start_kernel_log();
std::vector<std::string> stop_kernel_log();
void log_kernel(const char* family);

// While on, outputs and workspaces start as NaN, so that a cell that no kernel wrote shows.
void set_poisoning(bool enabled);
bool is_poisoning();

}  // namespace tno
