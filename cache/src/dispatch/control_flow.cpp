// A body here may not run, or may run many times. So what it asserts is forgotten after it, and a
// value that can differ between runs becomes a fresh symbol.
#include "dispatch/control_flow.h"

#include <fmt/format.h>

#include <algorithm>

#include "dispatch/dense_layout.h"

namespace refold::detail {
namespace {

bool is_integer_value(const Argument& value) {
  return value.kind() == ArgumentKind::integer || value.kind() == ArgumentKind::sym_int;
}

bool is_truth_value(const Argument& value) {
  return value.kind() == ArgumentKind::boolean || value.kind() == ArgumentKind::sym_bool;
}

Size any_integer(ShapeEnv& shapes) {
  return shapes.create_data_dependent(std::numeric_limits<int64_t>::min());
}

std::vector<Argument> run_if_reached(FakeMode& mode, const BodyRunner& run, const Subgraph& body,
                                     std::span<const Argument> inputs) {
  const ShapeEnv::Checkpoint before = mode.shapes().checkpoint();
  std::vector<Argument> results = run(body, inputs);
  mode.shapes().forget_asserts_since(before);
  return results;
}

void require_predicate(FakeMode& mode, std::string_view op, const Argument& predicate) {
  if (is_truth_value(predicate)) return;
  const auto is_one = [&](SymInt size) { return refold::expect(mode.shapes().size(size) == 1); };
  if (predicate.is_tensor() && std::ranges::all_of(mode.meta(predicate.tensor()).sizes, is_one)) {
    return;
  }
  throw ShapeError(fmt::format("{}: the predicate must be a bool or have one element, but is {}",
                               op, to_string(predicate, mode.shapes())));
}

// The position of the first of `values` that shares its storage with `tensor`, or their number.
size_t first_alias(std::span<const Argument> values, FakeTensor tensor) {
  const auto shares = [&](const Argument& value) {
    return value.is_tensor() && value.tensor().storage == tensor.storage;
  };
  return std::ranges::find_if(values, shares) - values.begin();
}

bool same_type(const TensorMeta& a, const TensorMeta& b) {
  return a.dtype == b.dtype && a.device == b.device && a.layout == b.layout &&
         a.conjugate == b.conjugate && a.negative == b.negative && a.sizes.size() == b.sizes.size();
}

// Joins the results of the two branches, one position after another.
class BranchMerger {
 public:
  BranchMerger(FakeMode& mode, std::span<const Argument> operands, std::vector<Argument> if_true,
               std::vector<Argument> if_false)
      : mode_(mode),
        shapes_(mode.shapes()),
        operands_(operands),
        if_true_(std::move(if_true)),
        if_false_(std::move(if_false)) {}

  std::vector<Argument> merge() && {
    if (if_true_.size() != if_false_.size()) {
      throw ShapeError(fmt::format("higher_order.cond: the branches return {} and {} results",
                                   if_true_.size(), if_false_.size()));
    }
    while (merged_.size() < if_true_.size()) {
      merged_.push_back(merge_value(if_true_[merged_.size()], if_false_[merged_.size()]));
    }
    return std::move(merged_);
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    const size_t at = merged_.size();
    throw ShapeError(
        fmt::format("higher_order.cond: the branches differ in the {} of result {}: "
                    "{} and {}",
                    what, at, to_string(if_true_[at], shapes_), to_string(if_false_[at], shapes_)));
  }

  Argument merge_value(const Argument& a, const Argument& b) {
    if (a.is_tensor() && b.is_tensor()) return merge_tensor(a.tensor(), b.tensor());
    if (is_integer_value(a) && is_integer_value(b)) {
      return either(a.sym_int(), b.sym_int(), std::numeric_limits<int64_t>::min());
    }
    if (a == b) return a;
    if (is_truth_value(a) && is_truth_value(b)) return shapes_.create_data_dependent_bool();
    refuse("type or value");
  }

  SymInt either(SymInt a, SymInt b, int64_t lowest) {
    const Size x = shapes_.size(a);
    const Size y = shapes_.size(b);
    if (refold::known(x == y)) return x.sym_int();
    if (x.is_symbolic() || y.is_symbolic()) return shapes_.create_data_dependent(lowest).sym_int();
    return shapes_.create_data_dependent(refold::min(x, y).integer(), refold::max(x, y).integer())
        .sym_int();
  }

  FakeTensor merge_tensor(FakeTensor a, FakeTensor b) {
    const TensorMeta& x = mode_.meta(a);
    const TensorMeta& y = mode_.meta(b);
    if (!same_type(x, y)) refuse("dtype, device or rank");
    const size_t operand = first_alias(operands_, a);
    const size_t result = first_alias(if_true_, a);
    if (operand != first_alias(operands_, b) || result != first_alias(if_false_, b)) {
      refuse("aliasing");
    }

    std::vector<SymInt> sizes;
    sizes.reserve(x.sizes.size());
    for (size_t at = 0; at < x.sizes.size(); ++at) {
      sizes.push_back(either(x.sizes[at], y.sizes[at], 0));
    }
    std::vector<SymInt> strides(x.strides.begin(), x.strides.end());
    if (!std::ranges::equal(x.strides, y.strides)) {
      std::optional<DimensionOrder> order = dense_order(x, shapes_);
      if (!order || !is_dense_in(y, *order, shapes_)) order = dense_order(y, shapes_);
      if (order && is_dense_in(x, *order, shapes_)) {
        strides = dense_strides(sizes, *order, shapes_);
      } else {
        for (size_t at = 0; at < strides.size(); ++at) {
          strides[at] = either(x.strides[at], y.strides[at], 0);
        }
      }
    }
    TensorMeta meta = x;
    meta.sizes = sizes;
    meta.strides = strides;
    meta.offset = either(x.offset, y.offset, 0);
    meta.requires_grad = x.requires_grad || y.requires_grad;

    // A new storage, even where a branch returned a constant: the other need not agree.
    FakeTensor tensor = mode_.tensor(meta);
    if (operand < operands_.size()) tensor.storage = a.storage;
    if (result < merged_.size()) tensor.storage = merged_[result].tensor().storage;
    return tensor;
  }

  FakeMode& mode_;
  ShapeEnv& shapes_;
  std::span<const Argument> operands_;
  std::vector<Argument> if_true_;
  std::vector<Argument> if_false_;
  std::vector<Argument> merged_;
};

// The value after any number of trips.
Argument after_loop(FakeMode& mode, size_t position, const Argument& before,
                    const Argument& after_one, std::span<const Argument> inputs) {
  ShapeEnv& shapes = mode.shapes();
  if (is_integer_value(before) && is_integer_value(after_one)) return any_integer(shapes).sym_int();
  if (is_truth_value(before) && is_truth_value(after_one)) {
    return shapes.create_data_dependent_bool();
  }
  const auto refuse = [&](std::string_view rule) {
    return ShapeError(fmt::format("higher_order.while_loop: carried value {} {}: {} becomes {}",
                                  position, rule, to_string(before, shapes),
                                  to_string(after_one, shapes)));
  };
  if (!before.is_tensor() || !after_one.is_tensor()) throw refuse("must keep its type");
  const TensorMeta& x = mode.meta(before.tensor());
  const TensorMeta& y = mode.meta(after_one.tensor());
  const auto same_size = [&](SymInt a, SymInt b) {
    return refold::expect(shapes.size(a) == shapes.size(b));
  };
  if (!same_type(x, y) || !std::ranges::equal(x.sizes, y.sizes, same_size)) {
    throw refuse("must keep its dtype, device and shape");
  }
  if (first_alias(inputs, after_one.tensor()) < inputs.size()) {
    throw refuse("must not alias an input of the body");
  }
  TensorMeta meta = y;
  meta.requires_grad = y.requires_grad || (x.requires_grad && mode.settings().grad_enabled);
  return mode.tensor(meta);
}

}  // namespace

std::vector<Argument> run_cond(FakeMode& mode, const BodyRunner& run, const Argument& predicate,
                               const Subgraph& if_true, const Subgraph& if_false,
                               std::span<const Argument> operands) {
  require_predicate(mode, "higher_order.cond", predicate);
  if (predicate.kind() == ArgumentKind::boolean) {
    return run(predicate.boolean() ? if_true : if_false, operands);
  }
  std::vector<Argument> when_true = run_if_reached(mode, run, if_true, operands);
  std::vector<Argument> when_false = run_if_reached(mode, run, if_false, operands);
  return BranchMerger(mode, operands, std::move(when_true), std::move(when_false)).merge();
}

std::vector<Argument> run_while_loop(FakeMode& mode, const BodyRunner& run,
                                     const Subgraph& condition, const Subgraph& body,
                                     std::span<const Argument> carried,
                                     std::span<const Argument> additional) {
  // The bodies must hold for every trip, so they see neither the first values nor any contents.
  std::vector<Argument> inputs(carried.begin(), carried.end());
  for (Argument& input : inputs) {
    if (is_integer_value(input)) input = any_integer(mode.shapes()).sym_int();
    if (is_truth_value(input)) input = mode.shapes().create_data_dependent_bool();
  }
  inputs.insert(inputs.end(), additional.begin(), additional.end());
  Settings settings = mode.settings();
  settings.evaluate_constants = false;
  const SettingsScope scope(mode, settings);

  const std::vector<Argument> goes_on = run_if_reached(mode, run, condition, inputs);
  if (goes_on.size() != 1) {
    throw ShapeError(fmt::format("higher_order.while_loop: the condition returns {} results, not 1",
                                 goes_on.size()));
  }
  require_predicate(mode, "higher_order.while_loop", goes_on.front());
  std::vector<Argument> results = run_if_reached(mode, run, body, inputs);
  if (results.size() != carried.size()) {
    throw ShapeError(
        fmt::format("higher_order.while_loop: {} values are carried, but the body returns {}",
                    carried.size(), results.size()));
  }
  for (size_t at = 0; at < results.size(); ++at) {
    results[at] = after_loop(mode, at, carried[at], results[at], inputs);
  }
  return results;
}

}  // namespace refold::detail
