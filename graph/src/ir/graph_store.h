// The graphs and text that the copies of a `Program` share.
#pragma once

#include <tsl/robin_set.h>

#include <deque>
#include <memory_resource>
#include <set>

#include "refold/graph/observation.h"
#include "refold/graph/program.h"

namespace refold::detail {

class GraphStore;

/// A graph in its store, as the dispatch cache sees it.
class StoredGraph : public Subgraph {
 public:
  StoredGraph(const GraphStore& store, Graph graph, size_t nesting)
      : store_(store), graph_(std::move(graph)), nesting_(nesting) {}

  const GraphStore& store() const { return store_; }
  const Graph& graph() const { return graph_; }
  /// How many levels of bodies lie below it.
  size_t nesting() const { return nesting_; }

  std::string_view identifier() const override { return graph_.name(); }
  std::vector<Argument> run(FakeMode& mode, std::span<const Argument> inputs) const override;

 private:
  const GraphStore& store_;
  Graph graph_;
  size_t nesting_;
};

class GraphStore {
 public:
  explicit GraphStore(FakeMode& mode) : mode_(mode), mode_lifetime_(mode.lifetime()) {}

  FakeMode& mode() const {
    require_live_mode();
    return mode_;
  }
  GraphId add(Graph graph);
  /// How many levels of bodies lie below `graph`. Throws `LimitError` if they are too many.
  size_t nesting_of(const Graph& graph) const;
  /// Throws `UsageError` for an id of another store.
  const StoredGraph& at(GraphId id) const;
  size_t size() const { return graphs_.size(); }
  /// See `Program::set_late_records`.
  void set_late_records(std::function<std::optional<Argument>(Tag)> find) {
    late_records_ = std::move(find);
  }
  std::optional<Argument> late_record(Tag tag) const {
    return late_records_ ? late_records_(tag) : std::nullopt;
  }

  std::string_view keep(std::string_view text);
  const Location* keep(const Location& location);
  const Observation* keep(const Observation& observation) {
    return &*observations_.insert(observation).first;
  }

 private:
  struct TextHash {
    size_t operator()(std::string_view text) const;
  };
  // The fields of a kept location are kept once each, so their addresses stand for them.
  struct FieldAddressHash {
    size_t operator()(const Location* location) const;
  };
  struct SameFieldAddresses {
    bool operator()(const Location* a, const Location* b) const;
  };

  void require_live_mode() const {
    if (mode_lifetime_.expired()) [[unlikely]]
      throw_mode_destroyed();
  }
  [[noreturn]] static void throw_mode_destroyed();
  std::string_view keep_once(std::string_view text);

  FakeMode& mode_;
  std::weak_ptr<const void> mode_lifetime_;
  std::deque<StoredGraph> graphs_;
  std::function<std::optional<Argument>(Tag)> late_records_;
  std::pmr::monotonic_buffer_resource arena_;
  tsl::robin_set<std::string_view, TextHash, std::equal_to<>, std::allocator<std::string_view>,
                 true>
      location_fields_;
  tsl::robin_set<const Location*, FieldAddressHash, SameFieldAddresses> locations_;
  std::set<Observation> observations_;
};

}  // namespace refold::detail
