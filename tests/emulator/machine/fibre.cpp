#include "machine/fibre.h"

#include <ucontext.h>

#include "machine/memory.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} * 1024;

jmp_buf scheduler;
Fibre* current = nullptr;

}  // namespace

Fibre::Fibre(void (*body)()) : body_(body) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = map_guarded(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  current = this;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void Fibre::enter() {
  if (_setjmp(current->beginning_) != 0) current->body_();
  _longjmp(scheduler, 1);
}

void Fibre::resume() {
  current = this;
  if (_setjmp(scheduler) != 0) return;
  if (started_) _longjmp(paused_, 1);
  started_ = true;
  _longjmp(beginning_, 1);
}

void Fibre::yield() {
  if (_setjmp(paused_) == 0) _longjmp(scheduler, 1);
}

}  // namespace emulator
