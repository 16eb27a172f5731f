// Messages, symbols and the binding of arguments, for both readers.
#include "formats/reading.h"

#include <fmt/format.h>

#include <algorithm>

#include "refold/logging/printable.h"

namespace refold::detail {

void throw_past_limit(std::string_view what, uint64_t limit, std::string_view name) {
  throw LimitError(fmt::format("{} is past the limit of {} ({})", what, limit, name));
}

void rethrow_at(std::string_view place) {
  const auto message = [&](const Error& error) {
    return printable(fmt::format("{}: {}", place, error.what()));
  };
  try {
    throw;
  } catch (const LimitError& error) {
    throw LimitError(message(error));
  } catch (const IoError& error) {
    throw IoError(message(error));
  } catch (const Error& error) {
    throw FormatError(message(error));
  }
}

void refuse_foreign(std::string_view what) {
  throw FormatError(
      fmt::format("this is {}, not an exported program; make one with "
                  "torch.export.save(torch.export.export(model, example_inputs), \"model.pt2\")",
                  what));
}

std::string shown(std::string_view name) {
  const std::string_view start = first_characters(name, 120);
  return fmt::format("'{}{}'", printable(start), start.size() < name.size() ? "..." : "");
}

bool is_identifier(std::string_view name) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  return !name.empty() && !is_digit(name[0]) && std::all_of(name.begin(), name.end(), [&](char c) {
    return c == '_' || is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  });
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

SymInt declare_symbol(ShapeEnv& shapes, std::string_view name, const SymbolSpec& spec) {
  const Symbol* earlier = shapes.find_symbol(name);
  if (earlier == nullptr) return shapes.create_symbol(name, spec);
  const SymbolSpec& declared = earlier->declared;
  if (declared.hint != spec.hint || declared.min != spec.min || declared.max != spec.max) {
    throw FormatError(
        fmt::format("the symbol {} was declared before with another hint or range", shown(name)));
  }
  return earlier->value;
}

void CallBinder::clear() {
  given_.clear();
  written_.clear();
}

void CallBinder::add(std::string_view name, Operand operand) {
  given_.push_back({name, static_cast<uint32_t>(written_.size()), 1});
  written_.push_back(operand);
}

void CallBinder::add_list(std::string_view name, std::span<const Operand> items) {
  const size_t first = written_.size();
  append_list(written_, items, context_);
  given_.push_back(
      {name, static_cast<uint32_t>(first), static_cast<uint32_t>(written_.size() - first)});
}

void CallBinder::place(size_t given, size_t position) {
  Given& argument = given_[given];
  argument.position = static_cast<uint32_t>(position);
  const auto first = written_.begin() + argument.first;
  bound_.insert(bound_.end(), first, first + argument.count);
}

void CallBinder::bind(const Operator& op, size_t skipped) {
  positional_.clear();
  keywords_.clear();
  // No default is a tensor, so a tensor can stand for "the argument with this number".
  for (size_t given = skipped; given < given_.size(); ++given) {
    const Argument stand_in = FakeTensor{MetaId{}, StorageId{given}};
    if (!given_[given].name.empty()) {
      keywords_.push_back({given_[given].name, stand_in});
    } else if (keywords_.empty()) {
      positional_.push_back(stand_in);
    } else {
      throw ShapeError(fmt::format("{}: an argument without a name follows {}", op.name(),
                                   shown(keywords_.back().name)));
    }
  }
  bound_.clear();
  size_t position = 0;
  for (; position < skipped; ++position) place(position, position);
  for (const Argument& argument : bind_arguments(op, positional_, keywords_)) {
    if (argument.is_tensor()) {
      place(static_cast<size_t>(argument.tensor().storage), position);
    } else {
      bound_.emplace_back(context_.intern(argument));
    }
    ++position;
  }
}

OpId CallBinder::bind_unknown(std::string_view name, bool is_pure) {
  if (name.empty()) throw FormatError("the operator has no name");
  std::vector<std::string_view> names;
  bound_.clear();
  for (size_t given = 0; given < given_.size(); ++given) {
    names.push_back(given_[given].name);
    place(given, given);
  }
  const OpId op = context_.unknown_operator(name, names, is_pure);
  std::sort(names.begin(), names.end());
  const auto twice = std::adjacent_find(names.begin(), names.end(),
                                        [](auto a, auto b) { return !a.empty() && a == b; });
  if (twice != names.end()) {
    throw FormatError(fmt::format("{}: the argument {} is given twice", name, shown(*twice)));
  }
  return op;
}

}  // namespace refold::detail
