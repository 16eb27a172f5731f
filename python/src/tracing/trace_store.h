// What outlives the run of a module: its mode and symbols, and what Python said of each call.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "refold/graph/tracer.h"
#include "torch_constants.h"

namespace refold::python {

/// How the flattened results of an operator are handed back.
enum class ResultForm : uint8_t { nothing, one, list, tuple };

/// An operator of PyTorch, or a function on sizes.
struct TorchOperator {
  nb::object target;
  /// Null if no rule has PyTorch's parameters.
  OpId rule = nullptr;
  /// PyTorch's schema and effects, for the calls that no rule covers.
  Operator declared;
  /// Copies of `declared`, for results that were seen to alias otherwise than it says.
  std::deque<Operator> observed;
  std::vector<nb::object> parameter_names;
  ResultForm form = ResultForm::one;
  /// A result that equals the first argument is that very tensor, as for `to`.
  bool may_return_self = false;
  /// If set, it takes the call in place of the recorder.
  nb::object handler;
};

/// Where and how a node was called. A node's tag is the position of its site.
struct CallSite {
  /// Null for a call of bodies.
  const TorchOperator* op = nullptr;
  /// How many arguments were given by position, and a bit for each parameter given by name.
  uint32_t positional = 0;
  uint64_t keywords = 0;
  /// The stack trace, the module that was running, and the function of `torch` with the number of
  /// its calls so far.
  nb::object stack, module, function;
  uint32_t function_calls = 0;
};

/// Shared by a `Recorder` and the programs that come of it.
class TraceStore {
 public:
  explicit TraceStore(const nb::tuple& settings) : tracer(set_settings(settings)) {}

  Context context;
  FakeMode mode{context};
  TorchConstants constants{context};
  Tracer tracer;
  std::deque<TorchOperator> operators;
  std::vector<CallSite> sites;
  /// By operator, source line and reason.
  std::map<std::tuple<std::string, std::string, BypassReason>, uint64_t> bypasses;

  /// `(grad_enabled, default_dtype, autocast_cpu, autocast_cuda)`. Returns the mode.
  FakeMode& set_settings(const nb::tuple& settings);
  /// A Python number, or the text of an expression. Replaced symbols are substituted, unless the
  /// value depends on data: an assert about it holds only from the assert on.
  nb::object to_python(const Argument& scalar);
  /// `(dtype, device, sizes, strides, offset, requires_grad, conjugate, negative)`, with `size`
  /// applied to each integer.
  template <class Convert>
  nb::tuple describe(MetaId id, const Convert& size) {
    const TensorMeta& meta = context.meta(id);
    nb::list sizes;
    nb::list strides;
    for (const SymInt value : meta.sizes) sizes.append(size(value, false));
    for (const SymInt value : meta.strides) strides.append(size(value, true));
    return nb::make_tuple(constants.object(meta.dtype), constants.object(meta.device),
                          nb::tuple(sizes), nb::tuple(strides), size(meta.offset, true),
                          meta.requires_grad, meta.conjugate, meta.negative);
  }
  nb::tuple meta_to_python(uint32_t id);
  /// The inverse of `to_python`. It also reads SymPy's `srepr`.
  Argument parse(nb::handle described);
  /// The inverse of `meta_to_python`.
  MetaId meta_from_python(const nb::tuple& described);

  /// `(name, hint, min, max, is_float)` for each symbol, with the range that is known now.
  nb::list symbols();
  /// `(condition, is_runtime_assert, operator, source)` for each guard.
  nb::list guards() const;
};

}  // namespace refold::python
