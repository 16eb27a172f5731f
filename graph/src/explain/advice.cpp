#include "explain/advice.h"

#include "refold/logging/error.h"

namespace refold::detail {
namespace {

const char* advice_for_metadata(Property property) {
  switch (property) {
    case Property::dtype: return "Cast it before the block to share the body.";
    case Property::device: return "Move it to one device before the block to share the body.";
    case Property::requires_grad:
      return "Make it require a gradient in all copies or in none, or trace under torch.no_grad().";
    case Property::layout_in_memory:
      return "Pass a contiguous copy of it to each block to share the body.";
    case Property::size:
      return "Copies with other shapes need a body of their own; give them one shape to share it.";
    case Property::other: break;
  }
  return "Pass the same kind of value to each block to share the body.";
}

}  // namespace

const char* advice_for(const Difference& difference) {
  switch (difference.kind) {
    case MismatchKind::op:
      return "Run the same operators in each copy, or move the odd one out of the block.";
    case MismatchKind::constant:
      return "Give each copy the same value, or keep it in a tensor, such as a buffer, to share "
             "the body.";
    case MismatchKind::wiring:
      return "Connect the values in the same way in each copy to share the body.";
    case MismatchKind::aliasing:
      return "Clone the tensor before the block, so that each copy gets inputs that overlap alike.";
    case MismatchKind::settings:
      return "Run each copy under the same settings and annotations to share the body.";
    case MismatchKind::effects:
      return "Give the node the same writes and effects in each copy to share the body.";
    case MismatchKind::metadata: break;
  }
  return advice_for_metadata(difference.property);
}

RefusalWords words_for(RefusalReason reason) {
  using enum RefusalReason;
  switch (reason) {
    case writes_input:
      return {"writes to a tensor from outside the region",
              "Return the new value instead of writing in place, or export after "
              "run_decompositions()."};
    case result_aliases_input:
      return {"gives a view of an input, which a region may not return",
              "Take the view outside the block, or clone it."};
    case results_alias:
      return {"gives a result that shares memory with another",
              "Clone one of the two, or take the view outside the block."};
    case splits_scope:
      return {"belongs to a scope that a call cannot lie in or hold",
              "Open and close the scope within one block, or around the whole compile."};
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
              "Clone it within the block."};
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
