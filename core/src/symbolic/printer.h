// Writes expressions as Python.
#pragma once

#include <span>
#include <string>

#include "refold/core/shape_env.h"
#include "symbolic/expr_table.h"

namespace refold::detail {

std::string print_expression(ExprTable& table, std::span<const Symbol> symbols, ExprId id);

}  // namespace refold::detail
