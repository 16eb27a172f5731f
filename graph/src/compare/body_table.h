// The inside of a `SubgraphTable`, which folding also uses.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "compare/difference.h"
#include "ir/main_module.h"

namespace refold::detail {

/// What a body is entered with, and which others it may be shared with.
struct BodyEntry {
  std::span<const Argument> inputs;
  SettingsId settings{};
  /// Bodies stay apart unless these are equal too.
  Words group;
  /// For a body whose results were given and follow from no rule.
  const GraphFacts* given = nullptr;
  bool renames_symbols = false;
  /// Names the call in the log. If it is empty, the modules of the body do.
  std::string_view copy{};
};

/// Adds one call of a body to the metrics.
void count_use(bool is_new);

class BodyTable {
 public:
  struct Body {
    GraphId id{};
    std::string function;
    SettingsId settings{};
    std::vector<Argument> inputs;
  };

  explicit BodyTable(const Program& program) : program_(program) {}

  /// The number of the body that equals `graph`. If there is none, `add(number)` gives its graph.
  /// It may install other bodies meanwhile, which then get later numbers.
  template <class Add>
  uint32_t install(std::string_view function, const Graph& graph, const BodyEntry& entry,
                   const Add& add) {
    const uint32_t number = classes_.intern(encode(graph, entry));
    const bool is_new = number == bodies_.size();
    // The table that a traced body came from has counted its calls.
    if (graph.function().empty()) count_use(is_new);
    if (is_new) {
      bodies_.push_back(
          {{}, std::string(function), entry.settings, {entry.inputs.begin(), entry.inputs.end()}});
      const GraphId id = add(number);
      bodies_[number].id = id;
    }
    note_use(function, number, is_new, [&] {
      const auto size = static_cast<uint32_t>(graph.nodes().size());
      return std::string(entry.copy.empty() ? main_module(graph, 0, size) : entry.copy);
    });
    return number;
  }

  /// Logs one call of the body. `copy` is asked for the name of one that reuses it.
  void note_use(std::string_view function, uint32_t number, bool is_new,
                const std::function<std::string()>& copy);

  const std::vector<Body>& bodies() const { return bodies_; }
  /// The numbers of the bodies that `function` has used.
  std::span<const uint32_t> bodies_of(std::string_view function) const;
  /// The one among `candidates` that shares the most fields with the body, and the share of those.
  std::pair<uint32_t, double> closest(uint32_t number, std::span<const uint32_t> candidates) const;
  std::optional<Difference> mismatch(uint32_t left, uint32_t right) const;
  std::optional<Difference> why_new(uint32_t number) const;

  Program& program() { return program_; }
  BodyShapes& shapes() { return shapes_; }
  /// `subgraph_0`, `subgraph_1` and so on.
  std::string_view next_name();

 private:
  struct Function {
    std::vector<uint32_t> in_order;
    tsl::robin_set<uint32_t> used;
  };

  Words encode(const Graph& graph, const BodyEntry& entry);

  Program program_;
  BodyShapes shapes_;
  WordTable classes_;
  std::vector<Body> bodies_;
  std::map<std::string, Function, std::less<>> functions_;
  size_t names_given_ = 0;
};

}  // namespace refold::detail
