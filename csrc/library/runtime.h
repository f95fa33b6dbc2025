// What torch does for the extension, done for a plain program: the GPU, scratch memory and errors.
#pragma once

#include <functional>

#include "core/context.h"

namespace tno::library {

// Lends `body` the current GPU, its default stream and a workspace. Launchers return nothing, so
// what `body` throws is printed, and kept for tno_take_error.
void run(const char* launcher, const std::function<void(const Context&)>& body);

bool allows_tf32();

}  // namespace tno::library
