#include "dispatch/failed_call.h"

#include <fmt/format.h>

namespace refold::detail {

void rethrow_at(const Location& location) {
  const auto located = [&](const Error& error) {
    const std::string suffix = fmt::format(" (at {})", location.source);
    const std::string message = error.what();
    return location.source.empty() || message.ends_with(suffix) ? message : message + suffix;
  };
  try {
    throw;
  } catch (const DataDependentError& error) {
    throw DataDependentError(located(error));
  } catch (const ShapeError& error) {
    throw ShapeError(located(error));
  } catch (const NoRuleError& error) {
    throw NoRuleError(located(error));
  } catch (const LimitError& error) {
    throw LimitError(located(error));
  } catch (const CrosscheckError& error) {
    throw CrosscheckError(located(error));
  }
}

void throw_no_rule(std::string_view op) {
  throw NoRuleError(fmt::format(
      "{}: there is no rule for this operator; docs/operators.md says how to register one", op));
}

void refuse_change_to_body_input(const Operator& op, std::span<const Argument> arguments,
                                 std::span<const Argument> body_inputs) {
  for_each_leaf(body_inputs, [&](const Argument& input) {
    if (input.is_tensor() && input == arguments.front()) {
      throw ShapeError(fmt::format(
          "{}: a body may not change the sizes or strides of its input in place", op.name()));
    }
  });
}

}  // namespace refold::detail
