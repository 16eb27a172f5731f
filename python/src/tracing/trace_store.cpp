#include "trace_store.h"

#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "refold/logging/error.h"

namespace refold::python {

// The contents of tensors are left to Python, which knows them exactly where `torch.export` does.
FakeMode& TraceStore::set_settings(const nb::tuple& settings) {
  const auto lower = [&](nb::handle dtype) {
    return dtype.is_none() ? std::nullopt : std::optional(parse(dtype).dtype());
  };
  mode.set_settings({.default_dtype = parse(settings[1]).dtype(),
                     .grad_enabled = nb::cast<bool>(settings[0]),
                     .autocast_cpu = lower(settings[2]),
                     .autocast_cuda = lower(settings[3]),
                     .evaluate_constants = false});
  return mode;
}

nb::object TraceStore::to_python(const Argument& scalar) {
  ShapeEnv& shapes = mode.shapes();
  const bool stays = !scalar.is_symbolic_scalar() || shapes.depends_on_data(scalar.expr());
  const Argument now = stays ? scalar : shapes.canonical(scalar);
  return now.is_symbolic_scalar() ? nb::cast(shapes.to_string(now.expr())) : constants.object(now);
}

nb::tuple TraceStore::meta_to_python(uint32_t id) {
  return describe(MetaId{id}, [this](SymInt size, bool) { return to_python(size); });
}

Argument TraceStore::parse(nb::handle described) {
  if (!nb::isinstance<nb::str>(described)) return constants.known(described);
  ShapeEnv& shapes = mode.shapes();
  return parse_expression(nb::cast<std::string_view>(described), shapes,
                          [&](std::string_view name) {
                            const Symbol* const symbol = shapes.find_symbol(name);
                            if (symbol == nullptr)
                              throw FormatError(fmt::format("there is no symbol {}", name));
                            return symbol->is_float ? Argument(SymFloat{symbol->value.expr()})
                                                    : Argument(symbol->value);
                          });
}

MetaId TraceStore::meta_from_python(const nb::tuple& described) {
  const auto integers = [&](nb::handle items) {
    std::vector<SymInt> values;
    for (const nb::handle item : items) values.push_back(parse(item).sym_int());
    return values;
  };
  const std::vector<SymInt> sizes = integers(described[2]);
  const std::vector<SymInt> strides = integers(described[3]);
  return context.intern(TensorMeta{.dtype = parse(described[0]).dtype(),
                                   .device = parse(described[1]).device(),
                                   .requires_grad = nb::cast<bool>(described[5]),
                                   .conjugate = nb::cast<bool>(described[6]),
                                   .negative = nb::cast<bool>(described[7]),
                                   .sizes = sizes,
                                   .strides = strides,
                                   .offset = parse(described[4]).sym_int()});
}

nb::list TraceStore::symbols() {
  ShapeEnv& shapes = mode.shapes();
  nb::list all;
  for (const Symbol& symbol : shapes.symbols()) {
    const SizeRange range = symbol.is_float ? SizeRange{symbol.declared.min, symbol.declared.max}
                                            : shapes.range(shapes.size(symbol.value));
    all.append(
        nb::make_tuple(symbol.name, symbol.declared.hint, range.min, range.max, symbol.is_float));
  }
  return all;
}

nb::list TraceStore::guards() const {
  nb::list all;
  for (const Guard& guard : mode.shapes().guards()) {
    all.append(nb::make_tuple(mode.shapes().to_string(guard.condition), guard.is_runtime_assert,
                              guard.op, guard.source));
  }
  return all;
}

}  // namespace refold::python
