// Contractions over chosen dimensions: einsum, tensordot and their kin.
//
// The strides of `einsum` show how PyTorch computes it, so the rule takes the same steps. Every
// operand is viewed with one dimension to a subscript: the result's first, then the summed ones.
// Operands are then multiplied in pairs, and each pair's result is a permuted batch of matrices.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "ops/broadcast.h"
#include "ops/family.h"
#include "ops/matmul.h"
#include "ops/promotion.h"
#include "ops/reductions.h"
#include "ops/strides.h"
#include "ops/views.h"

namespace refold::ops {
namespace {

/// Subscripts are numbered A-Z and then a-z; the ellipsis comes after them.
constexpr int64_t ellipsis_subscript = 52;

bool lists(List<int64_t> items, int64_t item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

Dims parse_subscripts(RuleContext& rule, std::string_view term) {
  Dims subscripts;
  for (size_t i = 0; i < term.size(); ++i) {
    const char letter = term[i];
    if (letter >= 'A' && letter <= 'Z') {
      subscripts.push_back(letter - 'A');
    } else if (letter >= 'a' && letter <= 'z') {
      subscripts.push_back(letter - 'a' + 26);
    } else if (term.substr(i, 3) == "..." && !lists(subscripts, ellipsis_subscript)) {
      subscripts.push_back(ellipsis_subscript);
      i += 2;
    } else {
      rule.require(letter == ' ', "subscripts are letters and at most one ellipsis, got '{}'",
                   term);
    }
  }
  return subscripts;
}

/// An equation, with its subscripts given places among the dimensions that all operands share.
struct Equation {
  std::vector<Dims> terms;
  /// By subscript; -1 if it is not used. The ellipsis takes `ellipsis_rank` places.
  Dims place = Dims(ellipsis_subscript + 1, -1);
  int64_t ellipsis_rank = 0;
  int64_t result_rank = 0;
  int64_t rank = 0;

  void give_place(int64_t subscript) {
    place[subscript] = rank;
    rank += subscript == ellipsis_subscript ? ellipsis_rank : 1;
  }
};

Equation parse_equation(RuleContext& rule, std::string_view text, List<Tensor> operands) {
  Equation equation;
  const size_t arrow = text.find("->");
  const std::string_view inputs = text.substr(0, arrow);
  for (size_t start = 0; start <= inputs.size();) {
    const size_t end = std::min(inputs.find(',', start), inputs.size());
    equation.terms.push_back(parse_subscripts(rule, inputs.substr(start, end - start)));
    start = end + 1;
  }
  rule.require(std::ssize(equation.terms) == operands.size(), "'{}' takes {} operands, got {}",
               text, equation.terms.size(), operands.size());

  Dims uses(ellipsis_subscript + 1, 0);
  for (int64_t i = 0; i < operands.size(); ++i) {
    const Dims& term = equation.terms[i];
    const bool has_ellipsis = lists(term, ellipsis_subscript);
    const int64_t unnamed = operands[i].rank() - term.size() + (has_ellipsis ? 1 : 0);
    rule.require(has_ellipsis ? unnamed >= 0 : unnamed == 0,
                 "the subscripts of operand {} in '{}' do not fit its shape {}", i, text,
                 operands[i]);
    equation.ellipsis_rank = std::max(equation.ellipsis_rank, unnamed);
    for (const int64_t subscript : term) ++uses[subscript];
  }

  if (arrow == std::string_view::npos) {
    equation.give_place(ellipsis_subscript);
    for (int64_t subscript = 0; subscript < ellipsis_subscript; ++subscript)
      if (uses[subscript] == 1) equation.give_place(subscript);
  } else {
    for (const int64_t subscript : parse_subscripts(rule, text.substr(arrow + 2))) {
      rule.require(
          subscript == ellipsis_subscript || (uses[subscript] > 0 && equation.place[subscript] < 0),
          "a subscript of the result in '{}' is repeated or in no operand", text);
      equation.give_place(subscript);
    }
  }
  equation.result_rank = equation.rank;
  if (equation.place[ellipsis_subscript] < 0) equation.give_place(ellipsis_subscript);
  for (int64_t subscript = 0; subscript < ellipsis_subscript; ++subscript)
    if (uses[subscript] > 0 && equation.place[subscript] < 0) equation.give_place(subscript);
  return equation;
}

/// A view of the operand with every dimension in its place, and size 1 in the other places.
Tensor align_operand(RuleContext& rule, const Equation& equation, const Dims& term,
                     Tensor operand) {
  Dims source(equation.rank, -1);
  const int64_t unnamed = operand.rank() - term.size() + 1;
  int64_t dim = 0;
  for (const int64_t subscript : term) {
    const int64_t place = equation.place[subscript];
    if (subscript == ellipsis_subscript) {
      for (int64_t i = equation.ellipsis_rank - unnamed; i < equation.ellipsis_rank; ++i)
        source[place + i] = dim++;
    } else if (source[place] < 0) {
      source[place] = dim++;
    } else {
      rule.require_equal(operand.size(source[place]), operand.size(dim),
                         "a repeated subscript has two sizes in {}", operand);
      operand =
          movedim(rule, diagonal(rule, operand, 0, source[place], dim), {-1}, {source[place]});
    }
  }
  for (int64_t& from : source) {
    if (from >= 0) continue;
    operand = unsqueeze(rule, operand, dim);
    from = dim++;
  }
  return permute(rule, operand, source);
}

Tensor sum_subscripts(RuleContext& rule, const Tensor& operand, const Dims& dims, bool keepdim) {
  if (dims.empty()) return operand;
  return reduce(rule, operand, dims, keepdim,
                is_inexact(operand.dtype) ? operand.dtype : DType::int64);
}

/// `(a * b).sum(summed, keepdim=True)`, laid out as the `bmm` that computes it.
Tensor multiply_pair(RuleContext& rule, const Tensor& a, const Tensor& b, const Dims& summed) {
  if (summed.empty()) return arithmetic(rule, a, b);
  Sizes sizes = broadcast(rule, a.sizes, b.sizes);
  Dims batch, rows, columns;
  for (int64_t dim = 0; dim < a.rank(); ++dim) {
    if (lists(summed, dim)) {
      sizes[dim] = 1;
    } else {
      (is_one(a.size(dim)) ? columns : is_one(b.size(dim)) ? rows : batch).push_back(dim);
    }
  }
  // The operands change sides if that leaves the result in order.
  if (!rows.empty() && !columns.empty() && columns.back() < rows[0]) std::swap(rows, columns);
  Dims order = batch;
  order.append(rows);
  order.append(summed);
  order.append(columns);
  std::reverse(order.begin(), order.end());
  return rule.strided(sizes, strides_in_order(sizes, order), product_dtype(rule, a, b));
}

Tensor einsum(RuleContext& rule, std::string_view text, List<Tensor> tensors, List<int64_t> path) {
  const Equation equation = parse_equation(rule, text, tensors);
  rule.require(path.empty() || path.size() == 2 * (tensors.size() - 1),
               "the path {} does not fit {} operands", path, tensors.size());
  Tensors operands;
  Sizes sizes(equation.rank, 1);
  // How many of the remaining operands vary along each dimension.
  Dims users(equation.rank, 0);
  for (int64_t i = 0; i < tensors.size(); ++i) {
    operands.push_back(align_operand(rule, equation, equation.terms[i], tensors[i]));
    for (int64_t dim = 0; dim < equation.rank; ++dim) {
      const Size size = operands.back().size(dim);
      if (is_one(size)) continue;
      if (users[dim]++ == 0) sizes[dim] = size;
      rule.require_equal(size, sizes[dim], "in '{}', operand {} is {} but another has size {}",
                         text, i, tensors[i], sizes[dim]);
    }
  }

  for (int64_t step = 0; operands.size() > 1; step += 2) {
    const int64_t first = path.empty() ? 0 : std::min(path[step], path[step + 1]);
    const int64_t second = path.empty() ? 1 : std::max(path[step], path[step + 1]);
    rule.require(first >= 0 && first < second && second < std::ssize(operands),
                 "the path {} names operands that do not exist", path);
    const Tensor a = operands[first];
    const Tensor b = operands[second];
    operands.erase(operands.begin() + second);
    operands.erase(operands.begin() + first);
    Dims shared, only_a, only_b;
    for (int64_t dim = equation.result_rank; dim < equation.rank; ++dim) {
      const bool in_a = !is_one(a.size(dim));
      const bool in_b = !is_one(b.size(dim));
      if (in_a && in_b) --users[dim];
      if (users[dim] == 1 && (in_a || in_b))
        (in_a && in_b ? shared : in_a ? only_a : only_b).push_back(dim);
    }
    operands.insert(path.empty() ? operands.begin() : operands.end(),
                    multiply_pair(rule, sum_subscripts(rule, a, only_a, true),
                                  sum_subscripts(rule, b, only_b, true), shared));
  }

  if (equation.rank == equation.result_rank) return operands[0];
  if (tensors.size() > 1) return view(rule, operands[0], sizes.first(equation.result_rank));
  Dims summed;
  for (int64_t dim = equation.result_rank; dim < equation.rank; ++dim) summed.push_back(dim);
  return sum_subscripts(rule, operands[0], summed, false);
}

Tensor tensordot(RuleContext& rule, const Tensor& a, const Tensor& b, List<int64_t> a_dims,
                 List<int64_t> b_dims) {
  rule.require(a_dims.size() == b_dims.size(),
               "the lists of dimensions differ in length: {} and {}", a_dims, b_dims);
  const Dims left = wrap_dims(rule, a_dims, a.rank());
  const Dims right = wrap_dims(rule, b_dims, b.rank());
  bool broadcasts = false;
  for (int64_t i = 0; i < left.size(); ++i) {
    if (is_one(a.size(left[i])) || is_one(b.size(right[i]))) {
      broadcasts = true;
      continue;
    }
    rule.require_equal(a.size(left[i]), b.size(right[i]), "contracted sizes differ: {} and {}", a,
                       b);
  }
  Sizes sizes;
  for (int64_t dim = 0; dim < a.rank(); ++dim)
    if (!lists(left, dim)) sizes.push_back(a.size(dim));
  for (int64_t dim = 0; dim < b.rank(); ++dim)
    if (!lists(right, dim)) sizes.push_back(b.size(dim));
  Tensor result = rule.contiguous(sizes, product_dtype(rule, a, b));
  // A single number from two contiguous operands is a `dot`, which conjugates lazily.
  const auto is_dot_operand = [&](const Tensor& operand, Dims order) {
    for (int64_t dim = 0; dim < operand.rank(); ++dim)
      if (!lists(order, dim)) order.push_back(dim);
    return arrives_conjugated(operand) && is_contiguous(permute(rule, operand, order));
  };
  result.conjugate =
      is_dot_operand(a, left) && is_dot_operand(b, right) && !broadcasts && is_one(result.numel());
  return result;
}

Tensor inner(RuleContext& rule, const Tensor& a, const Tensor& b) {
  if (a.rank() == 0 || b.rank() == 0) return arithmetic(rule, a, b);
  rule.require_equal(a.size(-1), b.size(-1), "last sizes differ: {} and {}", a, b);
  return tensordot(rule, a, b, {-1}, {-1});
}

Tensor trilinear(RuleContext& rule, const Tensor& a, const Tensor& b, const Tensor& c,
                 List<int64_t> a_new, List<int64_t> b_new, List<int64_t> c_new,
                 List<int64_t> summed) {
  const int64_t rank = a.rank() + a_new.size();
  Sizes sizes(rank, 1);
  for (const auto& [operand, new_dims] : {std::pair(&a, a_new), {&b, b_new}, {&c, c_new}}) {
    rule.require(operand->rank() + new_dims.size() == rank, "{} cannot take the dimensions {}",
                 *operand, new_dims);
    Dims added = wrap_dims(rule, new_dims, rank);
    std::sort(added.begin(), added.end());
    Sizes expanded = operand->sizes;
    for (const int64_t dim : added) expanded.insert(dim, 1);
    sizes = broadcast(rule, sizes, expanded);
    product_dtype(rule, a, *operand);
  }
  const Tensor all = rule.contiguous(sizes, a.dtype);
  return summed.empty() ? all : reduce(rule, all, summed, false, a.dtype);
}

}  // namespace

void add_contraction(Registry& registry) {
  registry.add("einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor", einsum);
  registry.add("tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor",
               tensordot);
  registry.add("inner(Tensor self, Tensor other) -> Tensor", inner);
  registry.add(
      "_trilinear(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, int[] expand3, "
      "int[] sumdim, int unroll_dim=1) -> Tensor",
      trilinear);
}

}  // namespace refold::ops
