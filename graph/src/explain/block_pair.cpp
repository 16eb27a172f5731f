#include "explain/block_pair.h"

#include <fmt/format.h>

#include <set>

#include "regions/lifting.h"

namespace refold::detail {
namespace {

constexpr size_t most_causes_in_a_copy = 4;
constexpr uint64_t most_aligned_pairs = 250'000;
constexpr int64_t lines_of_context = 4;

bool is_scope(const NodeSequence& nodes, uint32_t position) {
  if (position == no_partner) return false;
  const HigherOrder kind = nodes.graph.nodes()[position].op->higher_order;
  return kind == HigherOrder::set_grad_enabled || kind == HigherOrder::autocast ||
         has(nodes.facts.nodes[position].effects, Effects::opens_scope);
}

bool gives_size(const NodeSequence& nodes, uint32_t position) {
  if (position == no_partner) return false;
  const Node& node = nodes.graph.nodes()[position];
  return node.result_count == 1 && nodes.facts.value(node.result()).kind() == ArgumentKind::sym_int;
}

// Zero for other operators. Source lines and tokens choose among nodes with the same one.
uint32_t likeness(const NodeSequence& nodes, uint32_t left, uint32_t right) {
  const Node& a = nodes.graph.nodes()[left];
  const Node& b = nodes.graph.nodes()[right];
  if (a.op != b.op) return 0;
  const bool has_one_line =
      a.location != nullptr && b.location != nullptr && a.location->source == b.location->source;
  return 2 + (has_one_line ? 1 : 0) + (nodes.tokens[left] == nodes.tokens[right] ? 1 : 0);
}

// The heaviest common subsequence. Nodes that face each other between two of its pairs are paired.
void align_middle(const NodeSequence& nodes, Block left, Block right, Alignment& out) {
  const size_t width = right.length() + 1;
  const bool is_small = uint64_t{left.length()} * right.length() <= most_aligned_pairs;
  std::vector<uint32_t> scores(is_small ? (left.length() + 1) * width : 0);
  const auto best = [&](uint32_t a, uint32_t b) -> uint32_t& {
    return scores[(a - left.begin) * width + (b - right.begin)];
  };
  for (uint32_t a = left.end; is_small && a-- > left.begin;) {
    for (uint32_t b = right.end; b-- > right.begin;) {
      best(a, b) =
          std::max({best(a + 1, b), best(a, b + 1), best(a + 1, b + 1) + likeness(nodes, a, b)});
    }
  }
  for (uint32_t a = left.begin, b = right.begin; a < left.end || b < right.end;) {
    const bool has_both = a < left.end && b < right.end;
    if (has_both && (!is_small || best(a, b) == best(a + 1, b + 1) + likeness(nodes, a, b))) {
      out.emplace_back(a++, b++);
    } else if (has_both ? best(a, b) == best(a + 1, b) : a < left.end) {
      out.emplace_back(a++, no_partner);
    } else {
      out.emplace_back(no_partner, b++);
    }
  }
}

std::string line_of(const NodeSequence& nodes, uint32_t position) {
  if (position == no_partner) return "";
  const Graph& graph = nodes.graph;
  const Program& program = nodes.encoder.program();
  const Node& node = graph.nodes()[position];
  std::string arguments;
  for_each_argument(graph.operands(node), [&](size_t at, std::span<const Operand> operands) {
    const bool is_list = operands[0].kind() == Operand::Kind::list;
    std::string text;
    for (const Operand operand : operands.subspan(is_list ? 1 : 0)) {
      if (!text.empty()) text += ", ";
      if (operand.kind() == Operand::Kind::constant) {
        text += to_string(program.context().constant(operand.constant()), program.mode().shapes());
      } else {
        text += operand.is_value() ? graph.label(operand.value()).name
                                   : program.graph(operand.graph()).name();
      }
    }
    arguments += (at == 0 ? "" : ", ") + (is_list ? '[' + text + ']' : text);
  });
  return fmt::format("{} = {}({})", graph.display_name(NodeId{position}), node.op->name(),
                     arguments);
}

}  // namespace

std::string_view operator_family(const Node& node) {
  constexpr std::string_view prefix = "aten.";
  std::string_view name = node.op->name();
  name.remove_prefix(name.starts_with(prefix) ? prefix.size() : name.rfind('.') + 1);
  name = name.substr(0, name.find('.'));
  return name.substr(0, name.find_last_not_of('_') + 1);
}

BlockPair::BlockPair(NodeSequence& nodes, const Block& left, const Block& right)
    : nodes_(nodes), left_(left), right_(right), a_{nodes.encoder}, b_{nodes.encoder} {
  nodes.encoder.interval(left.begin, left.end, a_.encoding);
  nodes.encoder.interval(right.begin, right.end, b_.encoding);
}

const Alignment& BlockPair::alignment() {
  if (!alignment_.empty()) return alignment_;
  Block left{left_.begin, left_.end};
  Block right{right_.begin, right_.end};
  const auto has_more = [&] { return left.length() > 0 && right.length() > 0; };
  while (has_more() && has_equal_operators({left.begin, right.begin}))
    alignment_.emplace_back(left.begin++, right.begin++);
  while (has_more() && has_equal_operators({left.end - 1, right.end - 1})) --left.end, --right.end;
  align_middle(nodes_, left, right, alignment_);
  while (left.end < left_.end) alignment_.emplace_back(left.end++, right.end++);
  return alignment_;
}

bool BlockPair::has_equal_operators(std::pair<uint32_t, uint32_t> row) const {
  return row.first != no_partner && row.second != no_partner &&
         nodes_.graph.nodes()[row.first].op == nodes_.graph.nodes()[row.second].op;
}

bool BlockPair::are_of_other_kinds() {
  uint32_t matched = 0;
  for (const auto& row : alignment()) {
    if (has_equal_operators(row)) {
      ++matched;
    } else if (is_scope(nodes_, row.first) || is_scope(nodes_, row.second)) {
      // An export hides the nodes of a scope in one node.
      return false;
    }
  }
  const uint32_t longer = std::max(left_.length(), right_.length());
  return longer - matched > std::max(longer / 4, 2U);
}

bool BlockPair::is_for_others(uint32_t position) const {
  const Node& node = nodes_.graph.nodes()[position];
  return gives_size(nodes_, position) ||
         (node.result_count > 0 && position + 1 < right_.end && left_.begin >= right_.end &&
          std::ranges::count(a_.encoding.inputs, node.result()) > 0);
}

bool BlockPair::right_computes_for_others() {
  return std::ranges::any_of(alignment(), [&](const auto& row) {
    return row.first == no_partner && is_for_others(row.second);
  });
}

bool BlockPair::right_computes_only_sizes() {
  return std::ranges::none_of(alignment(), [&](const auto& row) {
    return row.first == no_partner && is_for_others(row.second) && !gives_size(nodes_, row.second);
  });
}

std::vector<Cause> BlockPair::causes_beside_those() {
  const Alignment& rows = alignment();
  std::set<uint32_t> feeds_common_node;
  for (const auto& [left, right] : rows) {
    if (left == no_partner || right == no_partner) continue;
    for (const Operand operand : nodes_.graph.operands(nodes_.graph.nodes()[right])) {
      if (operand.is_value()) feeds_common_node.insert(nodes_.defined_by(operand.value()) - 1);
    }
  }
  for (uint32_t row = 0; row < rows.size(); ++row) {
    const auto [left, right] = rows[row];
    if (gives_size(nodes_, left) || gives_size(nodes_, right)) continue;
    if (left == no_partner && (is_for_others(right) || !feeds_common_node.contains(right)))
      continue;
    if (!has_equal_operators(rows[row])) return {in_operators(row)};
    if (nodes_.tokens[left] == nodes_.tokens[right]) continue;
    const Block a{left, left + 1};
    const Block b{right, right + 1};
    std::vector<Cause> found = BlockPair(nodes_, a, b).own_causes();
    for (Cause& cause : found) cause.row = row;
    if (!found.empty()) return found;
  }
  return {};
}

Cause BlockPair::in_operators(uint32_t row) {
  const auto [left, right] = alignment()[row];
  const auto side = [&](uint32_t position, const Block& block) {
    const bool is_absent = position == no_partner;
    if (is_absent) position = std::min(block.begin + row, block.end - 1);
    MismatchSide found = side_of(nodes_.graph, NodeId{position});
    found.value = is_absent ? "nothing" : nodes_.graph.nodes()[position].op->name();
    return std::pair(found, position);
  };
  const auto [a, left_position] = side(left, left_);
  const auto [b, right_position] = side(right, right_);
  const bool has_scope = is_scope(nodes_, left) || is_scope(nodes_, right);
  return {{{has_scope ? MismatchKind::settings : MismatchKind::op, "operator", a, b}},
          left_position,
          right_position,
          row};
}

Cause BlockPair::cause_at(size_t left_field, size_t right_field) {
  const Field& a = (*a_.encoding.fields)[left_field];
  const Field& b = (*b_.encoding.fields)[right_field];
  if (a.kind == FieldKind::op && b.kind == FieldKind::op)
    return in_operators(index(a.node) - left_.begin);
  Cause cause{explain(a_, left_field, b_, right_field), index(a.node), index(b.node),
              index(a.node) - left_.begin};
  Difference& difference = cause.difference;
  if (difference.path.starts_with("input ")) {
    // It is the odd block's input that the user must look for.
    difference.path.replace(6, difference.left.node.size(), difference.right.node);
    if (difference.kind == MismatchKind::metadata) cause.input = b.operand.value();
  }
  if (difference.kind == MismatchKind::aliasing) {
    const auto is_temporary = [&](const Field& field) {
      const ValueId value = field.operand.value();
      return field.kind == FieldKind::input_storage && nodes_.defined_by(value) > 0 &&
             nodes_.meta(value) != nullptr && !nodes_.is_written_from(value, 0);
    };
    difference.may_be_cloned = is_temporary(a) && is_temporary(b);
  }
  if (difference.kind == MismatchKind::constant && a.kind == FieldKind::constant) {
    const auto is_liftable = [&](const Field& field) {
      return field.position == 1 &&
             has_liftable_number(nodes_.encoder.program().context(), {nodes_.graph, nodes_.facts},
                                 nodes_.graph.node(field.node));
    };
    difference.may_be_lifted = is_liftable(a) && is_liftable(b);
    const auto suits_a_function = [&](const Field& field) {
      const uint8_t place =
          liftable_in_a_function(nodes_.encoder.program().context(), {nodes_.graph, nodes_.facts},
                                 nodes_.graph.node(field.node));
      return place != 0 && place == field.position;
    };
    difference.may_be_lifted_in_a_function = suits_a_function(a) && suits_a_function(b);
  }
  return cause;
}

// A weight of another dtype makes its block's output, and so the next block's input, differ too.
std::optional<Cause> BlockPair::in_weights(size_t left_field, size_t right_field,
                                           Property property) {
  const std::vector<Field>& a = *a_.encoding.fields;
  const std::vector<Field>& b = *b_.encoding.fields;
  for (size_t i = left_field, j = right_field;
       i < a.size() && j < b.size() && a[i].kind == b[j].kind; ++i, ++j) {
    if (a_.encoding.words[i] == b_.encoding.words[j]) continue;
    if (a[i].kind == FieldKind::op) break;
    // The first block's input is one of the graph too, but faces a computed value.
    const auto is_given = [&](const Field& field) {
      return field.kind == FieldKind::input_value && nodes_.defined_by(field.operand.value()) == 0;
    };
    if (!is_given(a[i]) || !is_given(b[j])) continue;
    if (Cause cause = cause_at(i, j); cause.difference.property == property) return cause;
  }
  return std::nullopt;
}

bool BlockPair::differs_in_gradient_only(size_t field) const {
  const Field& a = (*a_.encoding.fields)[field];
  const Field& b = (*b_.encoding.fields)[field];
  if (a.kind != b.kind || (a.kind != FieldKind::input_value && a.kind != FieldKind::result_value))
    return false;
  const TensorMeta* left = nodes_.meta(a.operand.value());
  const TensorMeta* right = nodes_.meta(b.operand.value());
  if (left == nullptr || right == nullptr || left->requires_grad == right->requires_grad)
    return false;
  TensorMeta flipped = *left;
  flipped.requires_grad = right->requires_grad;
  Context& context = nodes_.encoder.program().context();
  return nodes_.defined_by(a.operand.value()) + nodes_.defined_by(b.operand.value()) > 0 &&
         context.intern(flipped) == nodes_.facts.value(b.operand.value()).tensor().meta;
}

std::vector<Cause> BlockPair::find_causes(bool are_own) {
  const std::vector<Field>& a = *a_.encoding.fields;
  const std::vector<Field>& b = *b_.encoding.fields;
  std::vector<Cause> found;
  size_t at = 0;
  for (; at < std::min(a.size(), b.size()); ++at) {
    if (a_.encoding.words[at] == b_.encoding.words[at]) continue;
    if (are_own && differs_in_gradient_only(at)) continue;
    const bool stands_alone = a[at].kind == b[at].kind &&
                              (a[at].kind == FieldKind::constant || a[at].kind == FieldKind::body);
    const bool is_of_last_cause = !found.empty() && found.back().left == index(a[at].node);
    if (!is_of_last_cause && (!stands_alone || found.size() < most_causes_in_a_copy))
      found.push_back(cause_at(at, at));
    if (stands_alone) continue;
    Cause& last = found.back();
    if (last.input && !is_of_last_cause && nodes_.defined_by(a[at].operand.value()) > 0 &&
        right_.begin < left_.begin && last.difference.property != Property::size) {
      if (std::optional<Cause> root = in_weights(at, at, last.difference.property)) last = *root;
    }
    return found;
  }
  if (left_.length() != right_.length())
    found.push_back(in_operators(std::min(left_.length(), right_.length())));
  return found;
}

std::vector<ComparedLine> BlockPair::lines_around(uint32_t position) {
  const auto has_it = [&](const auto& row) {
    return row.first == position || row.second == position;
  };
  return lines_at(std::ranges::find_if(alignment(), has_it) - alignment().begin());
}

std::vector<ComparedLine> BlockPair::lines_at(int64_t row) {
  const Alignment& rows = alignment();
  std::vector<ComparedLine> lines;
  for (int64_t at = std::max<int64_t>(row - lines_of_context, 0);
       at < std::min<int64_t>(row + lines_of_context + 1, std::ssize(rows)); ++at) {
    lines.push_back({line_of(nodes_, rows[at].first), line_of(nodes_, rows[at].second), at == row});
  }
  return lines;
}

}  // namespace refold::detail
