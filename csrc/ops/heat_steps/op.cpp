// heat_steps. It is linear, so its backward is the adjoint sweep, whose own backward is the forward
// sweep, and neither saves a tensor.
#include <c10/util/FunctionRef.h>

#include "binding/op.h"
#include "core/for_each.h"
#include "ops/heat_steps/formula.h"

namespace tno::heat {
namespace {

using std::string_view;

constexpr const char* kOp = "heat_steps";

// The CPU

// Away from the ring there is nothing to test, and the loop vectorises.
template <class F>
void step_row(const Pass& pass, int64_t tall_row) {
  const int64_t width = pass.width, row = tall_row % pass.height;
  const F* from = static_cast<const F*>(pass.from) + tall_row * width;
  F* to = static_cast<F*>(pass.to) + tall_row * width;
  const auto with_care = [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) to[c] = next_value_at(pass, row, c, from + c, width);
  };
  if (row < 2 || row >= pass.height - 2 || width < 4) return with_care(0, width);
  with_care(0, 2);
#pragma omp simd
  for (int64_t c = 2; c < width - 2; ++c) {
    to[c] = next_value(
        Direction::kForward, [=](int down, int right) { return from[c + down * width + right]; },
        [](int, int) { return true; });
  }
  with_care(width - 2, width);
}

void cpu_step(const Pass& pass, Backend backend) {
  with_state_type(pass.dtype, [&]<class F>(F) {
    if (backend == Backend::kNaive) return cpu_for_each(pass.cells(), StepCell<F>{pass});
    cpu_for_each(pass.rows(), [&](int64_t row) { step_row<F>(pass, row); }, pass.width);
  });
}

// Kernels

// Takes a tensor through its steps, by passes that alternate between two buffers.
class Sweep {
 public:
  Sweep(Direction direction, const Tensor& grid, const Tensor& output, int64_t steps)
      : direction_(direction), grid_(grid), output_(output), steps_(steps) {}

  // Calls step(pass) for each step, with 16-bit grids cast before and after.
  void run_step_by_step(c10::function_ref<void(const Pass&)> step) const {
    if (copies()) return;
    const bool has_type = grid_.scalar_type() == state_type();
    const Tensor last = has_type ? output_ : buffer(state_type());
    run(dense(state_type()), last, 1, [&](const Pass& pass, int) { step(pass); });
    if (!has_type) output_.copy_(last);
  }

  void run_tuned(const Context& context) const {
    if (copies()) return;
    const Tensor first = dense(grid_.scalar_type());
    if (try_tuned_at_once(pass_between(first, output_), steps_, context)) return;
    run(first, output_, tuned_depth(grids(), steps_, context.gpu),
        [&](const Pass& pass, int steps) { tuned_steps(pass, steps, context); });
  }

 private:
  // 16-bit grids are kept in float32 between steps, and so rounded only once.
  at::ScalarType state_type() const {
    return grid_.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  }

  // Copies the grid if the steps would change nothing.
  bool copies() const {
    if (steps_ > 0 && grid_.numel() > 0 && grid_.size(-2) > 2 && grid_.size(-1) > 2) return false;
    output_.copy_(grid_);
    return true;
  }

  Grids grids() const {
    const int64_t height = grid_.size(-2), width = grid_.size(-1);
    return {dtype_of(state_type()), grid_.numel() / (height * width), height, width};
  }

  Tensor buffer(at::ScalarType type) const {
    return allocate(grid_, grid_.sym_sizes(), at::MemoryFormat::Contiguous, type);
  }

  Tensor dense(at::ScalarType type) const {
    return grid_.scalar_type() == type && grid_.is_contiguous() ? grid_ : buffer(type).copy_(grid_);
  }

  Pass pass_between(const Tensor& from, const Tensor& to) const {
    return {grids(),
            direction_,
            from.const_data_ptr(),
            to.mutable_data_ptr(),
            dtype_of(from.scalar_type()),
            dtype_of(to.scalar_type())};
  }

  // Calls take(pass, steps) with at most `depth` steps each time.
  void run(const Tensor& first, const Tensor& last, int depth,
           c10::function_ref<void(const Pass&, int)> take) const {
    const int64_t passes = (steps_ - 1) / depth + 1;
    const bool last_holds_state = last.scalar_type() == state_type();
    const Tensor between[] = {passes > 1 ? buffer(state_type()) : last,
                              passes > 2 && !last_holds_state ? buffer(state_type()) : last};
    const Tensor* from = &first;
    for (int64_t to_go = passes; to_go > 0; --to_go) {
      const Tensor& to = to_go == 1 ? last : between[to_go % 2];
      take(pass_between(*from, to),
           static_cast<int>(steps_ / passes + (to_go <= steps_ % passes ? 1 : 0)));
      from = &to;
    }
  }

  Direction direction_;
  const Tensor& grid_;
  const Tensor& output_;
  int64_t steps_;
};

template <Direction kDirection>
// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
Tensor sweep_kernel(const Tensor& grid, c10::SymInt steps, string_view backend) {
  const bool is_staged = backend == "halo" || backend == "tile";
  TNO_EXPECT(is_staged || backend == "auto" || backend == "naive" || backend == "tuned", kOp,
             "backend to be 'auto', 'naive', 'halo', 'tile' or 'tuned', got '", backend, "'");
  const Call call(kOp, is_staged ? "tuned" : backend, grid, "grid");
  TNO_EXPECT(!is_staged || !grid.is_cpu(), kOp, "grid to be on a CUDA device for backend='",
             backend, "', got the CPU");
  TNO_EXPECT(grid.dim() >= 2, kOp, "grid to have at least 2 dimensions (..., H, W), got shape ",
             grid.sym_sizes());
  TNO_EXPECT(steps >= 0, kOp, "steps to be zero or more, got ", steps);

  Tensor output = allocate(grid, grid.sym_sizes());
  if (grid.is_meta()) return output;
  const Sweep sweep(kDirection, grid, output, steps.expect_int());
  const bool is_halo = backend == "halo";
  call.run(
      [&] { sweep.run_step_by_step([&](const Pass& pass) { cpu_step(pass, call.backend()); }); },
      [&](const Context& context) {
        sweep.run_step_by_step([&](const Pass& pass) { naive_step(pass, context); });
      },
      [&](const Context& context) {
        if (!is_staged) return sweep.run_tuned(context);
        const auto step = is_halo ? halo_step : tile_step;
        sweep.run_step_by_step([&](const Pass& pass) { step(pass, context); });
      },
      nullptr, is_staged ? (is_halo ? "halo" : "tile") : "tuned");
  return output;
}

// Autograd

template <Direction kDirection, Direction kBack>
struct Linear : torch::autograd::Function<Linear<kDirection, kBack>> {
  static Tensor forward(AutogradContext* ctx, const Tensor& grid, const c10::SymInt& steps,
                        string_view backend) {
    ctx->saved_data["steps"] = steps;
    ctx->saved_data["backend"] = backend;
    return call_below_autograd<sweep_kernel<kDirection>>(grid, steps, backend);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    auto& data = ctx->saved_data;
    return {call<sweep_kernel<kBack>>(grads[0], data["steps"].toSymInt(),
                                      data["backend"].toStringView()),
            {},
            {}};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(naive_ops, library) {
  using enum Direction;
  define<sweep_kernel<kForward>, Linear<kForward, kAdjoint>>(
      library, "heat_steps(Tensor grid, SymInt steps, *, str backend='auto') -> Tensor");
  define<sweep_kernel<kAdjoint>, Linear<kAdjoint, kForward>>(
      library, "_heat_steps_backward(Tensor grad_output, SymInt steps, str backend) -> Tensor");
}

}  // namespace tno::heat
