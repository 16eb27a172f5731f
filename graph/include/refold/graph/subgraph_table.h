// The distinct bodies of a program.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "refold/graph/mismatch.h"
#include "refold/graph/program.h"

namespace refold {

namespace detail {
class BodyTable;
}  // namespace detail

/// Keeps one of each set of equal bodies, whichever functions they came from. It reports each
/// body on the `hierarchical_compile` channel and in the metrics `bodies_installed` and
/// `bodies_reused`.
class SubgraphTable {
 public:
  /// Bodies are added to the store that `program` shares with its copies.
  explicit SubgraphTable(const Program& program);
  ~SubgraphTable();
  SubgraphTable(SubgraphTable&&) noexcept;
  SubgraphTable& operator=(SubgraphTable&&) noexcept;

  /// Returns the equal body, or adds this one, in expected time that depends on its size alone.
  /// `inputs` and `settings` are what it was entered with.
  /// A new body without a name is called `subgraph_0`, `subgraph_1` and so on. The bodies
  /// that it calls need not have come from this table.
  GraphId install(std::string_view function, Graph body, std::span<const Argument> inputs,
                  SettingsId settings);

  /// Counts and logs one more call by `function` of a body that `install` has returned.
  void note_reuse(std::string_view function, GraphId body);

  /// How many distinct bodies there are, and how many of them `function` has.
  size_t size() const;
  size_t size(std::string_view function) const;

  /// How `body` (right) differs from the closest earlier body (left) of the function that added it.
  /// Empty if it was that function's first, or is not in the table. Worked out on each call.
  std::optional<Mismatch> why_new(GraphId body) const;

 private:
  std::unique_ptr<detail::BodyTable> bodies_;
};

}  // namespace refold
