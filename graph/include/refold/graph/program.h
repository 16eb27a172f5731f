// A root graph with the bodies that it calls.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "refold/cache/fake_mode.h"
#include "refold/graph/graph.h"
#include "refold/logging/atomic_file.h"

namespace refold {

namespace detail {
class GraphStore;
/// The file that a program was read from, as its writer needs it.
struct ProgramSource;
}  // namespace detail

/// A cheap handle. Copies share one store, to which graphs and text are only ever added, and each
/// has its own root; so a rewrite is a copy with a new root, and leaves the original as it was.
/// The symbols and tensors in a program belong to its `FakeMode`. Once that is destroyed, any use
/// of the program's graphs or mode throws `UsageError`.
class Program {
 public:
  /// The root is an empty graph, and the settings are the mode's.
  explicit Program(FakeMode& mode);

  FakeMode& mode() const;
  Context& context() const { return mode().context(); }

  /// The bodies that `graph` calls must have been added before it, so calls have no cycles.
  /// Throws `LimitError` if bodies nest deeper than `max_nesting`.
  GraphId add_graph(Graph graph);
  /// The reference lasts as long as any copy of the program.
  const Graph& graph(GraphId id) const;
  /// The graph as the argument of a higher-order operator.
  const Subgraph& subgraph(GraphId id) const;

  GraphId root_id() const { return root_; }
  const Graph& root() const { return graph(root_); }
  void set_root(GraphId root) { root_ = root; }
  /// The root and all that it calls, each once, and each before its callers.
  std::vector<GraphId> graphs() const;

  /// The settings that the root is entered with.
  SettingsId settings() const { return settings_; }
  void set_settings(SettingsId settings) { settings_ = settings; }

  /// Copies that last as long as any copy of the program.
  std::string_view keep(std::string_view text);
  /// Equal locations, and equal fields of different ones, are stored once. Null if it is empty.
  const Location* keep(const Location& location);
  /// Internal.
  const detail::Observation* keep(const detail::Observation& observation);

  /// What a new file that is made from the program gets: those of the file that it was read from.
  std::filesystem::perms permissions() const { return permissions_; }
  void set_permissions(std::filesystem::perms permissions) { permissions_ = permissions; }

  /// Internal.
  const std::shared_ptr<const detail::ProgramSource>& source() const { return source_; }
  void set_source(std::shared_ptr<const detail::ProgramSource> source) {
    source_ = std::move(source);
  }

  /// Internal. Gives the record of the value with a tag, if one is needed that its graph lacks.
  void set_late_records(std::function<std::optional<Argument>(Tag)> find);

  static constexpr size_t max_nesting = 64;

 private:
  std::shared_ptr<detail::GraphStore> store_;
  GraphId root_{};
  SettingsId settings_{};
  std::filesystem::perms permissions_ = AtomicFile::default_permissions;
  std::shared_ptr<const detail::ProgramSource> source_;
};

}  // namespace refold
