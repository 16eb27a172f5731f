// `CompiledFunction` for Python. Each entry is an `Entry` of `_compile/entry.py`, which finds its
// own inputs. They are only borrowed here, so that Python's collector sees every cycle.
#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <bit>
#include <deque>

#include "bindings.h"
#include "python_error.h"
#include "refold/cache/compiled_function.h"
#include "tracing/torch_constants.h"

namespace refold::python {
namespace {

using namespace nb::literals;
using Compiled = CompiledFunction<nb::object(nb::handle)>;

// The tensors and integers of one entry whose sizes may vary, as they were in the last call.
class FoundInputs {
 public:
  FoundInputs(const Settings& settings, nb::object storage_of)
      : call_{.settings = settings}, storage_of_(std::move(storage_of)) {}

  CallInput& add(std::string name, nb::handle value, CallInput input) {
    input.name = names_.emplace_back(std::move(name));
    numbers_.emplace_back(
        input.kind == CallInput::Kind::tensor ? nb::len(nb::object(value.attr(shape_))) * 2 : 0);
    inputs_.push_back(input);
    read(inputs_.size() - 1, value);
    return inputs_.back();
  }

  // The entry has checked each tensor's rank, and all its metadata but what is read here.
  const CallInputs& read_all(nb::handle values, const Settings& settings) {
    size_t at = 0;
    for (const nb::handle value : values) read(at++, value);
    call_.settings = settings;
    return as_last_read();
  }

  const CallInputs& as_last_read() {
    call_.inputs = inputs_;
    return call_;
  }

 private:
  void read(size_t at, nb::handle value) {
    CallInput& input = inputs_.at(at);
    if (input.kind == CallInput::Kind::size) {
      input.value = nb::cast<int64_t>(value);
      return;
    }
    std::vector<SymInt>& numbers = numbers_[at];
    size_t next = 0;
    for (const nb::object& row : {nb::object(value.attr(shape_)), value.attr(stride_)()}) {
      for (const nb::handle number : row) numbers.at(next++) = nb::cast<int64_t>(number);
    }
    input.meta.sizes = std::span(numbers).first(next / 2);
    input.meta.strides = std::span(numbers).last(next / 2);
    input.meta.offset = nb::cast<int64_t>(value.attr(offset_)());
    input.storage = nb::cast<uint64_t>(storage_of_(value));
  }

  static nb::object interned(const char* name) {
    return nb::steal(PyUnicode_InternFromString(name));
  }

  CallInputs call_;
  nb::object storage_of_;
  nb::object shape_ = interned("shape"), stride_ = interned("stride");
  nb::object offset_ = interned("storage_offset");
  std::deque<std::string> names_;
  std::deque<std::vector<SymInt>> numbers_;
  std::vector<CallInput> inputs_;
};

struct Draft {
  CompileRequest request;
  TorchConstants& constants;
  std::shared_ptr<FoundInputs> found;

  nb::object text_or_value(SymInt size) const {
    if (size.is_symbolic()) return nb::cast(request.mode().shapes().to_string(size));
    return nb::int_(size.integer());
  }

  // Returns `(sizes, strides, offset)`, with symbolic numbers as text. `marks` has a bit for each
  // size that is dynamic at once, and is None if none may ever be.
  nb::tuple add_tensor(std::string name, nb::handle tensor, const nb::tuple& row,
                       std::optional<uint64_t> marks) {
    CallInput input = CallInput::tensor({},
                                        {.dtype = constants.known(row[0]).dtype(),
                                         .device = constants.known(row[1]).device(),
                                         .requires_grad = nb::cast<bool>(row[5]),
                                         .conjugate = nb::cast<bool>(row[6]),
                                         .negative = nb::cast<bool>(row[7])},
                                        0);
    input.is_static = !marks;
    input.dynamic_dimensions = marks.value_or(0);
    const Argument fake = request.add_input(found->add(std::move(name), tensor, input));
    const TensorMeta& meta = request.mode().context().meta(fake.tensor().meta);
    const auto all = [&](std::span<const SymInt> sizes) {
      nb::list shown;
      for (const SymInt size : sizes) shown.append(text_or_value(size));
      return nb::tuple(shown);
    };
    return nb::make_tuple(all(meta.sizes), all(meta.strides), text_or_value(meta.offset));
  }

  nb::object add_integer(std::string name, nb::handle value) {
    CallInput input = CallInput::size({}, 0);
    input.dynamic_dimensions = 1;
    return text_or_value(request.add_input(found->add(std::move(name), value, input)).sym_int());
  }

  bool varies(const std::string& name, nb::handle number) {
    return request.varies(name,
                          PyFloat_Check(number.ptr())
                              ? std::bit_cast<int64_t>(nb::cast<double>(number))
                              : static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(number.ptr())));
  }

  nb::list symbols(size_t first) const {
    nb::list all;
    for (const Symbol& symbol : request.mode().shapes().symbols().subspan(first)) {
      all.append(nb::make_tuple(symbol.name, symbol.declared.hint, symbol.declared.min));
    }
    return all;
  }

  // Whether `condition` holds for this call. The artifact is used only where it has that value.
  bool decide(std::string_view condition) const {
    const Argument parsed = parse(condition);
    if (!parsed.is_symbolic_scalar()) return parsed.boolean();
    return refold::decide(request.mode().shapes().condition(parsed.sym_bool()));
  }

  // The same, without a guard.
  bool holds(std::string_view condition) const {
    const Argument parsed = parse(condition);
    if (!parsed.is_symbolic_scalar()) return parsed.boolean();
    const ShapeEnv& shapes = request.mode().shapes();
    std::vector<int64_t> hints;
    for (const Symbol& symbol : shapes.symbols()) hints.push_back(symbol.declared.hint.value_or(0));
    return shapes.evaluate(parsed.expr(), hints).value_or(0) != 0;
  }

  Argument parse(std::string_view condition) const {
    ShapeEnv& shapes = request.mode().shapes();
    return parse_expression(condition, shapes, [&](std::string_view name) {
      const Symbol* const symbol = shapes.find_symbol(name);
      if (symbol == nullptr) throw FormatError(fmt::format("there is no symbol {}", name));
      return Argument(symbol->value);
    });
  }
};

struct Artifact {
  std::shared_ptr<const Compiled::Artifact> run;
};

// One thread at a time may look up or start a draft. Another may be finishing one meanwhile.
class FunctionCache {
 public:
  FunctionCache(StackFrame definition, CompileOptions options)
      : compiled_(
            context_, Function(std::move(definition)), nullptr,
            [this](CompileRequest&) -> Compiled::Artifact {
              const nb::handle entry = entry_;
              call_in_compile(compile_);
              return [entry](nb::handle call) { return entry.attr("run")(call); };
            },
            std::move(options)) {}

  std::optional<Artifact> find(const nb::tuple& settings, nb::handle call) {
    call_ = call;
    return or_none(compiled_.lookup({.settings = read_settings(settings)}));
  }

  Draft draft(const nb::tuple& row, nb::handle call, nb::object storage_of) {
    call_ = call;
    const Settings settings = read_settings(row);
    return {compiled_.draft({.settings = settings}), constants_,
            std::make_shared<FoundInputs>(settings, std::move(storage_of))};
  }

  // The caller keeps `entry` alive from here on. `compile()` completes it.
  std::optional<Artifact> finish(Draft& draft, nb::handle entry, nb::handle compile, bool reuses) {
    const auto find = [this, entry, found = draft.found](const CallInputs& call) {
      const nb::object values = entry.attr("find")(call_);
      return values.is_none() ? nullptr : &found->read_all(values, call.settings);
    };
    const auto explain = [this, entry](const CallInputs&) {
      const nb::object row = entry.attr("explain")(call_);
      const auto text = [&](int at) { return nb::cast<std::string>(row[at]); };
      return std::pair(RecompileReason{text(0), text(1), text(2), text(3)},
                       nb::cast<double>(row[4]));
    };
    draft.request.find_inputs_with({find, explain});
    entry_ = entry;
    compile_ = compile;
    return or_none(compiled_.finish(draft.request, draft.found->as_last_read(),
                                    reuses ? DraftCost::reuse : DraftCost::compile));
  }

 private:
  static std::optional<Artifact> or_none(std::shared_ptr<const Compiled::Artifact> found) {
    return found ? std::optional(Artifact{std::move(found)}) : std::nullopt;
  }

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

  Context context_;
  TorchConstants constants_{context_};
  nb::handle call_, entry_, compile_;
  Compiled compiled_;
};

}  // namespace

void bind_function_cache(nb::module_& module) {
  nb::class_<Draft>(module, "Draft")
      .def("add_tensor", &Draft::add_tensor, "name"_a, "tensor"_a, "meta"_a, "marks"_a.none())
      .def("add_integer", &Draft::add_integer)
      .def("varies", &Draft::varies)
      .def("make_dynamic",
           [](Draft& self, const std::string& name) { return self.request.make_dynamic(name); })
      .def("symbols", &Draft::symbols)
      .def("decide", &Draft::decide)
      .def("holds", &Draft::holds)
      .def("why_missed",
           [](Draft& self) { return self.request.miss() ? to_string(*self.request.miss()) : ""; });
  nb::class_<Artifact>(module, "Artifact").def("__call__", [](Artifact& self, nb::handle call) {
    return (*self.run)(call);
  });
  nb::class_<FunctionCache>(module, "FunctionCache")
      .def(
          "__init__",
          [](FunctionCache* self, const nb::tuple& definition, size_t recompile_limit,
             bool full_graph, bool automatic_dynamic, std::optional<std::string> job_id,
             nb::object callers) {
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
            new (self) FunctionCache(frame(definition), std::move(options));
          },
          "definition"_a, "recompile_limit"_a, "full_graph"_a, "automatic_dynamic"_a,
          "job_id"_a.none(), "callers"_a)
      .def("find", &FunctionCache::find, nb::keep_alive<0, 1>())
      .def("draft", &FunctionCache::draft, nb::keep_alive<0, 1>())
      .def("finish", &FunctionCache::finish, nb::keep_alive<0, 1>());
}

}  // namespace refold::python
