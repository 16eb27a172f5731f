// The targets, with the behaviour of PyTorch that each restriction answers.
#include "refold/graph/target.h"

namespace refold::detail {
namespace {

std::string unless_freezing(const Compiler& compiler, std::string otherwise) {
  return compiler.freezes_weights ? "freezing needs each weight as a constant of its own graph"
                                  : std::move(otherwise);
}

}  // namespace

Target Target::exported() {
  return {.may_be_trained = true,
          .has_ambient_state = true,
          // Inductor reads such a result from the start of its storage.
          .returns_offsets = false,
          // Inductor would write over the operand when it reuses the result's buffer.
          .may_lose_identities = true,
          // Decomposing gives these a token, which cannot be loaded from inside a body.
          .holds_ordered_effects = false,
          // Decomposing fails on a body with two parents.
          .needs_one_parent = true};
}

Target Target::one_graph(const Compiler& compiler) {
  Target target = exported();
  target.obstacle = unless_freezing(
      compiler, compiler.writes_cpp_wrapper ? "the C++ wrapper refuses invoke_subgraph" : "");
  target.is_differentiated = compiler.trains;
  target.may_be_trained = false;
  // Inductor reorders calls, since it does not see that they draw.
  target.holds_draws = !compiler.follows_eager_draws;
  target.holds_scopes = false;
  // The backward pass traces a body again, after the scope around its call has ended.
  target.enters = ScopeKind::grad_mode;
  target.max_depth = 1;
  return target;
}

Target Target::functions(const Compiler& compiler) {
  return {.obstacle = unless_freezing(
              compiler, compiler.records_cuda_graphs
                            ? "a CUDA graph would copy the weights of each call of a body"
                            : ""),
          .is_differentiated = compiler.trains,
          .has_ambient_state = true,
          .needs_pieces = true,
          .passes_live_values = true,
          .needs_independent_operands = true,
          // A function enters the scopes around it again, and needs the node that leaves each.
          .needs_closed_scopes = true,
          .writes_operands = true,
          // An earlier function may have kept its result for the backward pass.
          .writes_to_copies = true,
          .returns_views = true,
          .detaches_results = true,
          .may_lose_identities = true,
          // The driver makes each call itself.
          .may_lose_calls = false,
          .holds_data_dependence = true,
          .holds_metadata_changes = true,
          .holds_inner_graphs = true,
          .renames_symbols = true,
          // A function takes each offset or index that varies as one more size.
          .takes_any_offset = true,
          .lifts_probabilities_and_indices = true,
          .max_depth = 1,
          // Each function pays for a run of the whole compiler, and for a barrier to fusion.
          .body_cost = 32,
          // Nothing compiles the calls, so a group need only outweigh the cost of making one.
          .group_weight = 64};
}

Target Target::to_store(const Program& program) { return program.source() ? exported() : Target(); }

}  // namespace refold::detail
