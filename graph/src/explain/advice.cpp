#include "explain/advice.h"

#include "refold/logging/error.h"

namespace refold::detail {
namespace {

const char* advice_for_metadata(Property property) {
  switch (property) {
    case Property::dtype:
      return "Cast it to the dtype of the others before the block, if that precision will do.";
    case Property::device: return "Move it to the device of the others before the block.";
    case Property::requires_grad:
      return "If only some copies are meant to train, there is nothing to do. Otherwise set "
             "requires_grad alike in all.";
    case Property::strides:
      return "Give it the strides of the others before the block, for example with contiguous().";
    case Property::offset:
      return "It starts elsewhere in its storage. If nothing writes to that, clone it before each "
             "block. Otherwise there is nothing to do.";
    case Property::size:
      return "Another shape needs a body of its own. If it is meant, there is nothing to do.";
    case Property::symbol:
      return "The sizes are equal in the example, but may vary apart. If they never do, declare "
             "both with one Dim. Otherwise there is nothing to do.";
    case Property::drop_rate:
    case Property::other: break;
  }
  return "If it is meant, there is nothing to do. Otherwise pass the same kind of value to each.";
}

const char* advice_for_drop_rate(const Difference& difference) {
  if (difference.may_be_lifted) {
    return "With --lift-numbers (lift_numbers=True), as in a compile, all rates but 0 share a "
           "body. One rate for all would too, but changes how the model trains.";
  }
  if (difference.may_be_lifted_in_a_function) {
    return "With refold.compile or the backend's split=True, all rates but 0 and 1 share a body. "
           "One rate for all would too, but changes how the model trains.";
  }
  return "One rate for all would share a body, but changes how the model trains.";
}

const char* advice_for_constant(const Difference& difference) {
  if (difference.property == Property::drop_rate) return advice_for_drop_rate(difference);
  if (difference.may_be_lifted)
    return "Keep the number in a buffer, or fold with --lift-numbers (lift_numbers=True).";
  if (difference.may_be_lifted_in_a_function)
    return "With refold.compile or the backend's split=True, the number becomes an operand.";
  return "If it is meant, there is nothing to do. Otherwise give each copy the same value.";
}

// A function enters a scope of settings again, which a body of one graph cannot.
const char* advice_for_scope(const Target& target, const Node& node) {
  const bool is_transform = !is_observed(node) || node.observation->scope == ScopeKind::transform;
  if (!target.holds_scopes && !is_transform) return "Compile with split=True.";
  return "Open and close the scope within each block, if the result is the same. Otherwise there "
         "is nothing to do.";
}

}  // namespace

const char* advice_for(const Difference& difference) {
  switch (difference.kind) {
    case MismatchKind::op:
      return "If it is meant, there is nothing to do. Otherwise run the same operators in each "
             "copy.";
    case MismatchKind::constant: return advice_for_constant(difference);
    case MismatchKind::wiring:
      return "If it is meant, there is nothing to do. Otherwise connect the values alike in each "
             "copy.";
    case MismatchKind::aliasing:
      return difference.may_be_cloned
                 ? "Nothing writes to it, so clone it before the block where it overlaps."
                 : "There is nothing to do: a copy of its own would change what the model "
                   "computes or learns.";
    case MismatchKind::settings:
      return "If it is meant, there is nothing to do. Otherwise run each copy under the same "
             "settings and annotations.";
    case MismatchKind::effects:
      return "Give the node the same writes and effects in each copy to share the body.";
    case MismatchKind::metadata: break;
  }
  return advice_for_metadata(difference.property);
}

RefusalWords words_for(RefusalReason reason, const Target& target, const Node& node) {
  using enum RefusalReason;
  switch (reason) {
    case writes_input:
      return {"writes to a tensor from outside the region",
              target.holds_scopes ? "Fold after run_decompositions(), which moves the write to the "
                                    "end, or use the torch.compile backend."
                                  : "Compile with split=True."};
    case result_aliases_input:
      return {"gives back an input or a view of one, which a region may not return",
              "If nothing writes to it later, clone that input within the block first."};
    case results_alias:
      return {"gives a result that shares memory with another",
              "If nothing writes to them later, clone one within the block."};
    case splits_scope:
      return {"belongs to a scope that a call cannot lie in or hold",
              advice_for_scope(target, node)};
    case unknown_operator:
      return {"has no schema, so it may do anything",
              "If it has no effects and returns fresh tensors, declare it pure (--pure), or "
              "register its schema."};
    case failed_node: return {"could not be propagated", "Fix the error that is reported for it."};
    case data_dependent:
      return {"makes or asserts on a value that depends on data",
              "Keep the shapes fixed, for example by masking instead of selecting."};
    case changes_metadata:
      return {"uses a tensor whose metadata changes in place",
              "Use the operator that returns a view instead of the in-place one."};
    case unsupported_value:
      return {"passes a value across the boundary that is not a plain tensor",
              "Compute that value before the first block."};
    case no_results:
      return {"ends a region whose results nothing uses", "Remove the unused computation."};
    case repeated_effect:
      return {"has an effect, and two calls with equal operands could be merged",
              "Give each copy an operand of its own."};
    case effect_token:
      return {"checks or prints, which PyTorch cannot order from inside a body",
              "Move it out of the block, or use a form that does not check, such as inv_ex."};
    case partial_gradient:
      return {
          "gives a result whose gradient may be missing or conjugated, which a call's backward "
          "pass cannot take",
          "Compute it outside the block, or under torch.no_grad()."};
    case storage_offset:
      return {"gives a result that starts at an offset, which Inductor misreads after a call",
              "If nothing writes to it later, clone it within the block."};
    case order_of_draws:
      return {"draws random numbers, and Inductor would not keep the calls in eager's order",
              "Turn fallback_random off, or compile with split=True."};
    case inner_graph:
      return {"has a graph of its own, which cannot lie inside an invoke_subgraph body",
              "Compile with split=True."};
    case later_write:
      return {"writes to a tensor that an earlier function would pass on under two names",
              "Compute a new tensor instead of writing in place."};
  }
  throw UsageError("there is no such refusal reason");
}

}  // namespace refold::detail
