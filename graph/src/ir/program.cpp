// A program's store of graphs and text.
#include "refold/graph/program.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <array>

#include "ir/graph_store.h"

namespace refold {
namespace detail {
namespace {

std::array<const char*, 3> field_addresses(const Location& location) {
  return {location.source.data(), location.module.data(), location.stack.data()};
}

}  // namespace

void GraphStore::throw_mode_destroyed() {
  throw UsageError(
      "the FakeMode of this program has been destroyed; keep the mode and its Context for as long "
      "as a Program, Tracer or GraphBuilder of theirs is used");
}

size_t GraphStore::nesting_of(const Graph& graph) const {
  size_t nesting = 0;
  for (const Node& node : graph.nodes()) {
    for (const Operand operand : graph.operands(node)) {
      if (operand.kind() != Operand::Kind::graph) continue;
      nesting = std::max(nesting, at(operand.graph()).nesting() + 1);
    }
  }
  if (nesting > Program::max_nesting) {
    throw LimitError(
        fmt::format("bodies are nested deeper than the limit of {}", Program::max_nesting));
  }
  return nesting;
}

GraphId GraphStore::add(Graph graph) {
  const size_t nesting = nesting_of(graph);
  graphs_.emplace_back(*this, std::move(graph), nesting);
  return GraphId{static_cast<uint32_t>(graphs_.size() - 1)};
}

const StoredGraph& GraphStore::at(GraphId id) const {
  require_live_mode();
  if (index(id) >= graphs_.size()) {
    throw UsageError(fmt::format("graph {} has not been added to this program", index(id)));
  }
  return graphs_[index(id)];
}

std::string_view GraphStore::keep(std::string_view text) {
  if (text.empty()) return {};
  auto* const copy = static_cast<char*>(arena_.allocate(text.size(), 1));
  std::ranges::copy(text, copy);
  return {copy, text.size()};
}

std::string_view GraphStore::keep_once(std::string_view text) {
  if (text.empty()) return {};
  const auto found = location_fields_.find(text);
  return found != location_fields_.end() ? *found : *location_fields_.insert(keep(text)).first;
}

const Location* GraphStore::keep(const Location& location) {
  if (location.source.empty() && location.module.empty() && location.stack.empty()) return nullptr;
  const Location fields{keep_once(location.source), keep_once(location.module),
                        keep_once(location.stack)};
  const auto found = locations_.find(&fields);
  if (found != locations_.end()) return *found;
  return *locations_.insert(std::pmr::polymorphic_allocator<>(&arena_).new_object<Location>(fields))
              .first;
}

size_t GraphStore::TextHash::operator()(std::string_view text) const {
  return XXH3_64bits(text.data(), text.size());
}

size_t GraphStore::FieldAddressHash::operator()(const Location* location) const {
  const auto addresses = field_addresses(*location);
  return XXH3_64bits(static_cast<const void*>(addresses.data()), sizeof(addresses));
}

bool GraphStore::SameFieldAddresses::operator()(const Location* a, const Location* b) const {
  return field_addresses(*a) == field_addresses(*b);
}

}  // namespace detail

Program::Program(FakeMode& mode)
    : store_(std::make_shared<detail::GraphStore>(mode)),
      root_(store_->add({})),
      settings_(mode.settings_id()) {}

FakeMode& Program::mode() const { return store_->mode(); }
GraphId Program::add_graph(Graph graph) { return store_->add(std::move(graph)); }
const Graph& Program::graph(GraphId id) const { return store_->at(id).graph(); }
const Subgraph& Program::subgraph(GraphId id) const { return store_->at(id); }
std::string_view Program::keep(std::string_view text) { return store_->keep(text); }
const Location* Program::keep(const Location& location) { return store_->keep(location); }
const detail::Observation* Program::keep(const detail::Observation& observation) {
  return store_->keep(observation);
}

std::vector<GraphId> Program::graphs() const {
  std::vector<GraphId> order;
  std::vector<bool> visited(store_->size());
  const auto visit = [&](const auto& self, GraphId id) -> void {
    const Graph& caller = graph(id);
    if (visited[index(id)]) return;
    visited[index(id)] = true;
    for (const Node& node : caller.nodes()) {
      for (const Operand operand : caller.operands(node)) {
        if (operand.kind() == Operand::Kind::graph) self(self, operand.graph());
      }
    }
    order.push_back(id);
  };
  visit(visit, root_);
  return order;
}

void Program::set_late_records(std::function<std::optional<Argument>(Tag)> find) {
  store_->set_late_records(std::move(find));
}

}  // namespace refold
