#include "compare/body_table.h"

#include <fmt/format.h>

#include "ir/graph_store.h"
#include "refold/graph/subgraph_table.h"
#include "refold/logging/channel.h"
#include "refold/logging/metrics.h"

namespace refold {
namespace detail {

void count_use(bool is_new) { metrics::increment(is_new ? "bodies_installed" : "bodies_reused"); }

Words BodyTable::encode(const Graph& graph, const BodyEntry& entry) {
  const std::vector<Argument> values =
      entry.given ? entry.given->values : values_from_inputs(graph, entry.inputs);
  Encoding encoding;
  RegionEncoder(shapes_, program_, graph, values, entry.given, {entry.renames_symbols})
      .whole(entry.settings, encoding);
  encoding.words.insert(encoding.words.end(), entry.group.begin(), entry.group.end());
  return std::move(encoding.words);
}

void BodyTable::note_use(std::string_view function, uint32_t number, bool is_new,
                         const std::function<std::string()>& copy) {
  auto found = functions_.find(function);
  if (found == functions_.end()) found = functions_.emplace(function, Function()).first;
  Function& user = found->second;
  if (user.used.insert(number).second) user.in_order.push_back(number);
  if (!channels::hierarchical_compile.enabled()) return;

  const std::string_view name = program_.graph(bodies_[number].id).name();
  if (!is_new) {
    const std::string label = copy();
    return REFOLD_LOG(channels::hierarchical_compile, "{}: reused body {}{}", function, name,
                      label.empty() ? "" : " for " + label);
  }
  const size_t count = user.in_order.size();
  REFOLD_LOG(channels::hierarchical_compile, "{}: installed body {}; it now has {} {}", function,
             name, count, count == 1 ? "body" : "bodies");
  if (const std::optional<Difference> why = why_new(number)) {
    REFOLD_LOG(channels::hierarchical_compile,
               "{}: body {} differs from its closest earlier one: {}", function, name,
               to_string(*why));
  }
}

std::span<const uint32_t> BodyTable::bodies_of(std::string_view function) const {
  const auto found = functions_.find(function);
  return found == functions_.end() ? std::span<const uint32_t>() : found->second.in_order;
}

std::pair<uint32_t, double> BodyTable::closest(uint32_t number,
                                               std::span<const uint32_t> candidates) const {
  // The first few and the latest, so that a function with many bodies does not take quadratic time.
  constexpr size_t compared_at_each_end = 16;
  const std::span<const uint64_t> words = classes_.words(number);
  std::pair<uint32_t, double> best{candidates.front(), -1};
  for (size_t at = 0; at < candidates.size(); ++at) {
    if (at == compared_at_each_end) at = std::max(at, candidates.size() - compared_at_each_end);
    const std::span<const uint64_t> other = classes_.words(candidates[at]);
    size_t from_front = 0;
    size_t from_back = 0;
    for (size_t i = 0; i < std::min(words.size(), other.size()); ++i) {
      from_front += words[i] == other[i] ? 1 : 0;
      from_back += words[words.size() - 1 - i] == other[other.size() - 1 - i] ? 1 : 0;
    }
    const double share = static_cast<double>(std::max(from_front, from_back)) /
                         static_cast<double>(std::max(words.size(), other.size()));
    if (share > best.second) best = {candidates[at], share};
  }
  return best;
}

std::optional<Difference> BodyTable::mismatch(uint32_t left, uint32_t right) const {
  const Body& a = bodies_[left];
  const Body& b = bodies_[right];
  const Graph& first = program_.graph(a.id);
  const Graph& second = program_.graph(b.id);
  return first_mismatch({program_, first, values_from_inputs(first, a.inputs), a.settings},
                        {program_, second, values_from_inputs(second, b.inputs), b.settings});
}

std::optional<Difference> BodyTable::why_new(uint32_t number) const {
  const std::span<const uint32_t> all = bodies_of(bodies_[number].function);
  const std::span<const uint32_t> earlier(all.begin(), std::ranges::find(all, number));
  if (earlier.empty()) return std::nullopt;
  return mismatch(closest(number, earlier).first, number);
}

std::string_view BodyTable::next_name() {
  return program_.keep(fmt::format("subgraph_{}", names_given_++));
}

}  // namespace detail

SubgraphTable::SubgraphTable(const Program& program)
    : bodies_(std::make_unique<detail::BodyTable>(program)) {}
SubgraphTable::~SubgraphTable() = default;
SubgraphTable::SubgraphTable(SubgraphTable&&) noexcept = default;
SubgraphTable& SubgraphTable::operator=(SubgraphTable&&) noexcept = default;

GraphId SubgraphTable::install(std::string_view function, Graph body,
                               std::span<const Argument> inputs, SettingsId settings) {
  Program& program = bodies_->program();
  // A body that nests too deeply must be refused before the table has noted it.
  static_cast<const detail::StoredGraph&>(program.subgraph(program.root_id()))
      .store()
      .nesting_of(body);
  const uint32_t number = bodies_->install(function, body, {inputs, settings}, [&](uint32_t) {
    if (body.name().empty()) body.set_name(bodies_->next_name());
    body.set_function(program.keep(function));
    return program.add_graph(std::move(body));
  });
  return bodies_->bodies()[number].id;
}

void SubgraphTable::note_reuse(std::string_view function, GraphId body) {
  const auto& all = bodies_->bodies();
  const auto found = std::ranges::find(all, body, &detail::BodyTable::Body::id);
  if (found == all.end()) throw UsageError("the body was not installed in this table");
  detail::count_use(false);
  bodies_->note_use(function, static_cast<uint32_t>(found - all.begin()), false, [] { return ""; });
}

size_t SubgraphTable::size() const { return bodies_->bodies().size(); }
size_t SubgraphTable::size(std::string_view function) const {
  return bodies_->bodies_of(function).size();
}

std::optional<Mismatch> SubgraphTable::why_new(GraphId body) const {
  const auto& all = bodies_->bodies();
  const auto found = std::ranges::find(all, body, &detail::BodyTable::Body::id);
  return found == all.end() ? std::nullopt
                            : bodies_->why_new(static_cast<uint32_t>(found - all.begin()));
}

}  // namespace refold
