// Turns a call into fake inputs and the guards that go with them, and puts those guards in words.
#include "compile/guard_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace refold::detail {

GuardSet::GuardSet(FakeMode& mode, const CallInputs& call, const std::set<std::string>& dynamic)
    : mode_(mode), settings_(call.settings) {
  mode.set_settings(call.settings);
  for (const CallInput& input : call.inputs) add_input(input, dynamic);
}

Argument GuardSet::add_found_input(const CallInput& input, const std::set<std::string>& dynamic) {
  shares_symbols_ = true;
  add_input(input, dynamic);
  return fake_inputs_.back();
}

void GuardSet::add_input(const CallInput& input, const std::set<std::string>& dynamic) {
  const size_t index = inputs_.size();
  const size_t first_alias = input.kind == CallInput::Kind::tensor
                                 ? first_with_storage_.emplace(input.storage, index).first->second
                                 : index;
  inputs_.push_back({std::string(input.name), input.kind, rules_.size(), first_alias, {}});
  fake_inputs_.push_back(fake_input(input, dynamic));
  symbol_values_.resize(symbol_sources_.size());
  distinct_storages_.resize(first_with_storage_.size());
}

Argument GuardSet::fake_input(const CallInput& input, const std::set<std::string>& dynamic) {
  Context& context = mode_.context();
  if (input.kind == CallInput::Kind::constant) return context.constant(context.intern(input.value));

  const size_t index = inputs_.size() - 1;
  const std::vector<Extent> extents = extents_of(input, index);
  if (input.kind == CallInput::Kind::size && extents[0].value < SymInt::min_integer) {
    rules_.push_back({Rule::Kind::equal, 0, extents[0].value});
    return input.value;
  }
  std::vector<SymInt> values;
  values.reserve(extents.size());
  for (const Extent& extent : extents) values.push_back(add_rule(extent, dynamic));
  if (input.kind == CallInput::Kind::size) return values[0];

  const size_t rank = input.meta.sizes.size();
  const std::span<SymInt> strides = std::span(values).subspan(rank, input.meta.strides.size());
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    Size elements = 1;
    size_t inner = dim;
    while (const std::optional<size_t> next = extents[rank + inner].spans_dimension) {
      inner = *next;
      elements *= mode_.shapes().size(values[inner]);
    }
    strides[dim] = (elements * mode_.shapes().size(strides[inner])).sym_int();
  }

  TensorMeta meta = input.meta;
  meta.sizes = std::span(values).first(rank);
  meta.strides = strides;
  meta.offset = values.back();
  const MetaId id = context.intern(meta);
  ExpectedInput& expected = inputs_.back();
  expected.meta = context.meta(id);
  if (expected.first_alias == index) return mode_.tensor(id);
  return FakeTensor{id, fake_inputs_[expected.first_alias].tensor().storage};
}

// Each dynamic extent gets a symbol of its own. Sizes that happen to be equal are not assumed to
// stay so; an operator that needs it adds the guard.
SymInt GuardSet::add_rule(const Extent& extent, const std::set<std::string>& dynamic) {
  if (extent.spans_dimension) {
    rules_.push_back({Rule::Kind::spans, static_cast<uint32_t>(*extent.spans_dimension), 0});
    return extent.value;
  }
  if (extent.value < extent.least_symbolic || !dynamic.contains(extent.source)) {
    rules_.push_back({Rule::Kind::equal, 0, extent.value});
    return extent.value;
  }
  const auto number = static_cast<uint32_t>(symbol_sources_.size());
  if (shares_symbols_) {
    std::string family = inputs_.back().name;
    std::erase_if(family, [](unsigned char c) { return std::isdigit(c) != 0; });
    const auto [kin, is_new] = kin_.try_emplace({family + extent.field, extent.value}, number);
    if (!is_new) {
      rules_.push_back({Rule::Kind::shared, kin->second, 0});
      return mode_.shapes().symbols()[kin->second].value;
    }
  }
  rules_.push_back({Rule::Kind::symbol, number, extent.least_symbolic});
  symbol_sources_.push_back({inputs_.size() - 1, extent});
  return mode_.shapes().create_symbol(fmt::format("s{}", number),
                                      {.hint = extent.value, .min = extent.least_symbolic});
}

const Symbol* GuardSet::unbound_symbol() const {
  for (const Symbol& symbol : mode_.shapes().symbols().subspan(symbol_sources_.size())) {
    if (symbol.declared.hint) return &symbol;
  }
  return nullptr;
}

std::string GuardSet::in_terms_of_inputs(const Guard& guard, std::vector<size_t>* symbols) const {
  const ShapeEnv& shapes = mode_.shapes();
  const std::string text = shapes.to_string(guard.condition);
  std::string shown;
  for (auto start = text.begin(); start != text.end();) {
    const auto end = std::max(start + 1, std::find_if_not(start, text.end(), [](unsigned char c) {
                                return std::isalnum(c) != 0 || c == '_';
                              }));
    const std::string_view word(start, end);
    const Symbol* symbol = shapes.find_symbol(word);
    const size_t number = symbol != nullptr ? symbol - shapes.symbols().data() : SIZE_MAX;
    if (number < symbol_sources_.size()) {
      shown += symbol_sources_[number].extent.source;
      if (symbols != nullptr) symbols->push_back(number);
    } else {
      shown += word;
    }
    start = end;
  }
  if (!guard.op.empty()) shown += ", for " + guard.op;
  if (!guard.source.empty()) shown += ", at " + guard.source;
  return shown;
}

// Blames the first of the guard's symbols that has changed since the compile.
RecompileReason GuardSet::reason_for(const Guard& guard) const {
  std::vector<size_t> symbols;
  const std::string text = in_terms_of_inputs(guard, &symbols);
  for (const size_t number : symbols) {
    const auto& [input, extent] = symbol_sources_[number];
    if (symbol_values_[number] == extent.value) continue;
    return {input_label(inputs_[input].name, input), extent.field, std::to_string(extent.value),
            std::to_string(symbol_values_[number]), text};
  }
  return {"inputs", "shape guard", "True", "False", text};
}

std::vector<std::string> GuardSet::describe() const {
  const ShapeEnv& shapes = mode_.shapes();
  const auto label = [&](size_t index) { return input_label(inputs_[index].name, index); };
  std::vector<std::string> lines;
  for (size_t index = 0; index < inputs_.size(); ++index) {
    std::string line =
        fmt::format("{} is {}", label(index), to_string(fake_inputs_[index], shapes));
    if (inputs_[index].kind == CallInput::Kind::tensor) {
      const TensorMeta& meta = inputs_[index].meta;
      const std::vector<Argument> strides(meta.strides.begin(), meta.strides.end());
      line +=
          fmt::format(" on {}, strides {}, offset {}", to_string(meta.device),
                      to_string(Argument::list(strides), shapes), shapes.to_string(meta.offset));
      if (meta.layout != Layout::strided) line += fmt::format(", {}", to_string(meta.layout));
      if (meta.requires_grad) line += ", requires_grad";
      if (meta.conjugate) line += ", conjugate";
      if (meta.negative) line += ", negative";
      if (meta.inference) line += ", inference";
      const size_t alias = inputs_[index].first_alias;
      line += alias == index ? ", in a storage apart" : ", in the storage of " + label(alias);
    }
    lines.push_back(std::move(line));
  }
  lines.push_back(fmt::format("settings are as compiled, with grad mode {} and default dtype {}",
                              settings_.grad_enabled ? "on" : "off",
                              to_string(settings_.default_dtype)));
  for (const SymbolSource& symbol : symbol_sources_) {
    lines.push_back(fmt::format("{} >= {}", symbol.extent.source, symbol.extent.least_symbolic));
  }
  for (const Guard& guard : shapes.guards()) {
    if (!guard.is_runtime_assert) lines.push_back(in_terms_of_inputs(guard));
  }
  return lines;
}

}  // namespace refold::detail
