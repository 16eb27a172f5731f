// `CompiledFunction` for Python. It reads a call from tuples, and hands artifacts back as
// callables.
#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <deque>

#include "bindings.h"
#include "python_error.h"
#include "refold/cache/compiled_function.h"
#include "tracing/torch_constants.h"

namespace refold::python {
namespace {

using namespace nb::literals;
using Compiled = CompiledFunction<nb::object(nb::handle)>;

// The inputs of some rows, with what they point into.
class InputRows {
 public:
  // A row is `(name, value, dynamic)` for an integer, and for a tensor `(name, metadata, storage,
  // is_inference, dynamic)`. `dynamic` has a bit for each size, and is None for a weight.
  void read(nb::handle rows, TorchConstants& constants, std::vector<CallInput>& inputs) {
    rows_ = nb::borrow(rows);
    numbers_.clear();
    for (const nb::handle row : rows) {
      const auto name = nb::cast<std::string_view>(row[0]);
      const size_t length = nb::len(row);
      CallInput& input =
          inputs.emplace_back(length == 3 ? CallInput::size(name, nb::cast<int64_t>(row[1]))
                                          : CallInput::tensor(name, meta(row[1], constants),
                                                              nb::cast<uint64_t>(row[2])));
      input.meta.inference = length != 3 && nb::cast<bool>(row[3]);
      const nb::object dynamic = row[length - 1];
      input.is_static = dynamic.is_none();
      if (!input.is_static) input.dynamic_dimensions = nb::cast<uint64_t>(dynamic);
    }
  }

 private:
  std::span<const SymInt> integers(nb::handle items) {
    std::vector<SymInt>& values = numbers_.emplace_back();
    for (const nb::handle item : items) values.emplace_back(nb::cast<int64_t>(item));
    return values;
  }

  TensorMeta meta(nb::handle row, TorchConstants& constants) {
    return {.dtype = constants.known(row[0]).dtype(),
            .device = constants.known(row[1]).device(),
            .requires_grad = nb::cast<bool>(row[5]),
            .conjugate = nb::cast<bool>(row[6]),
            .negative = nb::cast<bool>(row[7]),
            .sizes = integers(row[2]),
            .strides = integers(row[3]),
            .offset = nb::cast<int64_t>(row[4])};
  }

  nb::object rows_;
  std::deque<std::vector<SymInt>> numbers_;
};

// Valid during the callback that it is given to.
struct Request {
  CompileRequest& request;
  size_t weights;

  nb::object spell(SymInt size) const {
    if (size.is_symbolic()) return nb::cast(request.mode().shapes().to_string(size));
    return nb::int_(size.integer());
  }

  // An integer, or `(sizes, strides, offset)`, for each argument. Symbolic numbers are text.
  nb::list arguments() const {
    const auto all = [&](std::span<const SymInt> sizes) {
      nb::list spelled;
      for (const SymInt size : sizes) spelled.append(spell(size));
      return nb::tuple(spelled);
    };
    nb::list rows;
    for (const Argument& input : request.inputs().subspan(weights)) {
      if (!input.is_tensor()) {
        rows.append(spell(input.sym_int()));
        continue;
      }
      const TensorMeta& meta = request.mode().context().meta(input.tensor().meta);
      rows.append(nb::make_tuple(all(meta.sizes), all(meta.strides), spell(meta.offset)));
    }
    return rows;
  }

  nb::list symbols() const {
    nb::list all;
    for (const Symbol& symbol : request.mode().shapes().symbols()) {
      all.append(nb::make_tuple(symbol.name, symbol.declared.hint, symbol.declared.min));
    }
    return all;
  }

  // Whether `condition` holds for this call. The artifact is used only where it has that value.
  bool decide(std::string_view condition) const {
    ShapeEnv& shapes = request.mode().shapes();
    const Argument parsed = parse_expression(condition, shapes, [&](std::string_view name) {
      const Symbol* const symbol = shapes.find_symbol(name);
      if (symbol == nullptr) throw FormatError(fmt::format("there is no symbol {}", name));
      return Argument(symbol->value);
    });
    if (!parsed.is_symbolic_scalar()) return parsed.boolean();
    return refold::decide(shapes.condition(parsed.sym_bool()));
  }
};

struct Artifact {
  std::shared_ptr<const Compiled::Artifact> run;
};

// For one thread at a time. Its entries are hidden from Python's collector, so they must not refer
// to whatever holds the cache.
class FunctionCache {
 public:
  // `first_difference(old, new)` gives `(input, field, old, new)` for two sets of facts.
  FunctionCache(StackFrame definition, CompileOptions options, nb::object first_difference)
      : first_difference_(std::move(first_difference)),
        compiled_(
            context_, Function(std::move(definition)), nullptr,
            [this](CompileRequest& request) { return compile(request); }, std::move(options)) {}

  // They come before the arguments of every call, until they are set again.
  void set_weights(nb::handle rows) {
    weights_.clear();
    weight_rows_.read(rows, constants_, weights_);
    inputs_ = weights_;
    inputs_.insert(inputs_.end(), arguments_.begin(), arguments_.end());
    call_.inputs = inputs_;
  }

  // `facts` are what only Python can compare. `compile(request)` returns `(artifact, facts)`, or
  // a reason to start again. Without `compile`, this only looks.
  std::optional<Artifact> find(const nb::tuple& settings, nb::handle rows, nb::handle facts,
                               nb::handle compile) {
    arguments_.clear();
    argument_rows_.read(rows, constants_, arguments_);
    inputs_.resize(weights_.size());
    inputs_.insert(inputs_.end(), arguments_.begin(), arguments_.end());
    call_ = {inputs_, read_settings(settings)};
    facts_ = facts;
    compile_ = compile;
    auto found = compile.is_none() ? compiled_.lookup(call_) : compiled_.lookup_or_compile(call_);
    return found ? std::optional(Artifact{std::move(found)}) : std::nullopt;
  }

  // For the call that is being compiled. Empty if there is no entry yet.
  std::string why_missed() {
    const std::optional<RecompileReason> reason = compiled_.explain_miss(call_);
    return reason ? to_string(*reason) : "";
  }

  size_t size() const { return compiled_.size(); }

 private:
  // `(grad_enabled, default_dtype, autocast_cpu, autocast_cuda, inference_mode, default_device)`
  Settings read_settings(const nb::tuple& row) {
    const auto lower = [&](nb::handle dtype) {
      return dtype.is_none() ? std::nullopt : std::optional(constants_.known(dtype).dtype());
    };
    return {.default_dtype = constants_.known(row[1]).dtype(),
            .default_device = constants_.known(row[5]).device(),
            .grad_enabled = nb::cast<bool>(row[0]),
            .inference_mode = nb::cast<bool>(row[4]),
            .autocast_cpu = lower(row[2]),
            .autocast_cuda = lower(row[3])};
  }

  Compiled::Artifact compile(CompileRequest& request) {
    const nb::object made = call_in_compile(compile_, Request{request, weights_.size()});
    if (nb::isinstance<nb::str>(made)) request.restart(nb::cast<std::string>(made));
    const nb::object facts = made[1];
    request.guard(
        "python_state", [this, facts](const CallInputs&) { return facts.equal(facts_); },
        [this, facts](const CallInputs&) {
          const nb::object found = first_difference_(facts, facts_);
          const auto text = [&](int at) { return nb::cast<std::string>(found[at]); };
          return RecompileReason{text(0), text(1), text(2), text(3)};
        });
    return [run = nb::object(made[0])](nb::handle operands) { return run(operands); };
  }

  Context context_;
  TorchConstants constants_{context_};
  nb::object first_difference_;
  InputRows weight_rows_, argument_rows_;
  std::vector<CallInput> weights_, arguments_, inputs_;
  CallInputs call_;
  nb::handle facts_, compile_;
  Compiled compiled_;
};

}  // namespace

void bind_function_cache(nb::module_& module) {
  nb::class_<Request>(module, "CompileRequest")
      .def("arguments", &Request::arguments)
      .def("symbols", &Request::symbols)
      .def("decide", &Request::decide);
  nb::class_<Artifact>(module, "Artifact").def("__call__", [](Artifact& self, nb::handle operands) {
    return (*self.run)(operands);
  });
  nb::class_<FunctionCache>(module, "FunctionCache")
      .def(
          "__init__",
          [](FunctionCache* self, const nb::tuple& definition, size_t recompile_limit,
             bool full_graph, bool automatic_dynamic, std::optional<std::string> job_id,
             nb::object callers, nb::object first_difference) {
            const auto frame = [](nb::handle row) {
              return StackFrame{nb::cast<std::string>(row[0]), nb::cast<std::string>(row[1]),
                                nb::cast<int>(row[2])};
            };
            CompileOptions options;
            options.recompile_limit = recompile_limit;
            options.full_graph = full_graph;
            options.automatic_dynamic = automatic_dynamic;
            options.job_id = std::move(job_id);
            options.callers = [callers = std::move(callers), frame] {
              std::vector<StackFrame> frames;
              for (const nb::handle row : callers()) frames.push_back(frame(row));
              return frames;
            };
            new (self)
                FunctionCache(frame(definition), std::move(options), std::move(first_difference));
          },
          "definition"_a, "recompile_limit"_a, "full_graph"_a, "automatic_dynamic"_a,
          "job_id"_a.none(), "callers"_a, "first_difference"_a)
      .def("set_weights", &FunctionCache::set_weights)
      .def("find", &FunctionCache::find, "settings"_a, "rows"_a, "facts"_a, "compile"_a.none(),
           nb::keep_alive<0, 1>())
      .def("why_missed", &FunctionCache::why_missed)
      .def("__len__", &FunctionCache::size);
}

}  // namespace refold::python
