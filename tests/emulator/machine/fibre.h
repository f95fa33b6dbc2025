// A thread of execution that runs only when resumed, and until it yields.
#pragma once

#include <csetjmp>

namespace emulator {

// A switch is a _longjmp, which unlike swapcontext makes no system call.
class Fibre {
 public:
  explicit Fibre(void (*body)());

  // Makes the next resume() start the body afresh, wherever it had got to.
  void rewind() { started_ = false; }
  void resume();
  void yield();

 private:
  static void enter();

  void (*body_)();
  bool started_ = false;
  jmp_buf beginning_{};
  jmp_buf paused_{};
};

}  // namespace emulator
